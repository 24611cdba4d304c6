"""Sends many customers' webhooks from one queue.

- Fair: a customer with a large backlog does not hold up the others.
- Ordered: each URL gets its events one at a time and in order, also while it is failing.
- Limited: a customer gets at most 2 requests at once and 100 a second, counting both events and pings.

`python examples/webhooks.py` sends events to a receiver of its own that fails now and then, and reports what
arrived. To send your own:

    bullwork worker examples.webhooks:app
    bullwork send examples.webhooks:app deliver \\
        '{"hook": {"customer": "acme", "url": "http://localhost"}, "event": {}}'
    bullwork status examples.webhooks:app

A real service must also keep customers' URLs from reaching its own network, as with an egress proxy.
"""

import asyncio
import hashlib
import hmac
import json
import os
import threading
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from bullwork import App, Backoff, current

SECRET = os.environ.get("WEBHOOK_SECRET", "for the demonstration only").encode()

app = App(
    task_defaults={
        "fair_key": "hook.customer",
        "limit_key": "hook.customer",
        "limit_group": "requests",
        "max_concurrency": 2,
        "rate_limit": "100/s",
    }
)


@dataclass
class Hook:
    customer: str
    url: str


class Refused(Exception):
    """The receiver will never take this request, so it is not retried."""


def sign(body: bytes) -> str:
    return hmac.new(SECRET, body, hashlib.sha256).hexdigest()


def post(hook: Hook, event: dict[str, Any]) -> int:
    if not hook.url.startswith(("http://", "https://")):
        raise Refused(f"{hook.url!r} is not an HTTP URL.")
    body = json.dumps(event).encode()
    # A job can run twice, so the receiver gets an id by which to ignore a repeat.
    headers = {"Content-Type": "application/json", "Webhook-Id": current().id, "Webhook-Signature": sign(body)}
    try:
        with urllib.request.urlopen(urllib.request.Request(hook.url, body, headers), timeout=10) as response:
            return int(response.status)
    except urllib.error.HTTPError as error:
        error.close()
        if error.code < 500 and error.code not in (408, 429):
            raise Refused(f"{hook.url} answered {error.code}.") from None
        raise


@app.task(name="deliver", order_key="hook.url", retries=20, retry_on=OSError, backoff=Backoff.exponential(0.05))
def deliver(hook: Hook, event: dict[str, Any]) -> int:
    return post(hook, event)


@app.task(name="ping")
def ping(hook: Hook) -> int:
    """Tests a URL, without waiting behind its events."""
    return post(hook, {"type": "ping"})


@contextmanager
def receiver(received: list[tuple[str, dict[str, Any]]]) -> Iterator[str]:
    """Adds each path and event that it accepts to the list. It fails the first try of every tenth event."""
    failed: set[str] = set()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            body, id = self.rfile.read(int(self.headers["Content-Length"])), self.headers["Webhook-Id"]
            event, status = json.loads(body), 204
            if not hmac.compare_digest(self.headers["Webhook-Signature"], sign(body)) or event.get("type") == "invalid":
                status = 400
            elif event.get("number", 0) % 10 == 5 and id not in failed:
                failed.add(id)
                status = 503
            else:
                received.append((self.path, event))
            self.send_response(status)
            self.end_headers()

        def log_message(self, *_: object) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def main() -> None:
    received: list[tuple[str, dict[str, Any]]] = []
    with receiver(received) as address:
        for customer, urls, events in (("big", 10, 12), ("small", 1, 3)):
            hooks = [Hook(customer, f"{address}/{customer}/{url}") for url in range(urls)]
            deliver.delay_many((hook, {"number": number}) for number in range(events) for hook in hooks)
        largest = app.queue().keys()[0]
        print(f"The largest key is {largest.key}, with {largest.waiting} jobs waiting.")
        asyncio.run(app.worker(burst=True).run())
    paths = [path for path, _ in received]
    print(f"The small customer was enqueued last, and got request {paths.index('/small/0') + 1} of {len(paths)}.")
    for path in sorted(set(paths)):
        print(path, *(event["number"] for each, event in received if each == path))


if __name__ == "__main__":
    main()
