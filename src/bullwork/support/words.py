"""Wording that messages share."""

from __future__ import annotations


def counted(number: int, noun: str) -> str:
    """As in "1 job" and "2,500 jobs"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
