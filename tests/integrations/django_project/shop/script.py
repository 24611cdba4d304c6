"""Holds no task, so no job may cause it to be imported."""

from pathlib import Path

Path(__file__).with_name("imported").touch()


def run():
    return "ran"
