"""Periodic jobs. `timing` finds the ticks, `state` is what the workers share, and `firing` acts on both."""

from bullwork.schedule.definition import Schedule, ScheduleKeywords, declare
from bullwork.schedule.state import ScheduleInfo

__all__ = ["Schedule", "ScheduleInfo", "ScheduleKeywords", "declare"]
