"""A WSGI site that has used its app by the time gunicorn forks, and then patches."""

from green_tasks import add, app

assert add.delay(0, 0).get(60) == 0


def site(environ, start_response):
    path = environ["PATH_INFO"]
    if path == "/wait":
        body = add.using(id="held", countdown=600).delay(20, 22).get(60)
    elif path == "/release":
        body = app.job("held", queue="default").run_now()
    else:
        body = add.delay(int(path[1:]), 1).get(60)
    start_response("200 OK", [])
    return [str(body).encode()]
