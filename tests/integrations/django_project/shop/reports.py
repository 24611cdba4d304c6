"""Not named `tasks`, and imported by nothing that a worker imports."""

from django.tasks import task


@task(queue_name="reports")
def report(title):
    return title.upper()
