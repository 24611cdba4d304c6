"""Not named `tasks`, and imported by nothing that a worker imports."""

from bullwork.integrations.django import task as job


@job(name="report", max_concurrency=1)
def report(title: str) -> str:
    return title.upper()
