"""Periodic jobs. `timing` finds the ticks, `state` is what the workers share, and `firing` acts on both.

A schedule is *declared* in the workers' code, or *saved* in the store by any process.
"""

from bullwork.schedule.definition import Schedule, ScheduleKeywords
from bullwork.schedule.listing import ScheduleInfo, SchedulePage

__all__ = ["Schedule", "ScheduleInfo", "ScheduleKeywords", "SchedulePage"]
