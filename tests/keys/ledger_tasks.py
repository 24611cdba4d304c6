"""A worker for test_crashes.py. Each run of a job writes down its start and its end."""

import asyncio
import os
import signal

from bullwork import App, Backoff, current

app = App(os.environ["TEST_URL"], results=os.environ["TEST_RESULTS"] or None, namespace=os.environ["TEST_NAMESPACE"])
record = os.open("record", os.O_WRONLY | os.O_APPEND | os.O_CREAT)


@app.task(name="post", retries=1, backoff=Backoff.fixed(0.01))
async def post(account: int, number: int, fault: str) -> None:
    os.write(record, f"start {account} {number}\n".encode())
    await asyncio.sleep(0.001)
    if fault == "kill" and not os.path.exists(mark := f"killed-{account}"):
        os.close(os.open(mark, os.O_CREAT))
        os.kill(os.getpid(), signal.SIGKILL)
    os.write(record, f"end {account} {number}\n".encode())
    assert fault != "dead" and (fault != "retry" or current().retries)


if __name__ == "__main__":
    asyncio.run(app.worker(visibility_timeout=3600, concurrency=3).run())
