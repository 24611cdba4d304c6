"""A Python worker for the Bull queue `text`."""

import os
from collections import Counter

from bullwork import App

app = App(os.environ.get("REDIS_URL", "redis://localhost:6379"), namespace="bull", default_queue="text")


@app.task(name="count-words")
def count_words(text: str, top: int = 10) -> dict[str, int]:
    if not text.strip():
        raise ValueError("there are no words to count")
    return dict(Counter(text.split()).most_common(top))
