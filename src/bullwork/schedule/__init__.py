"""Periodic jobs. A schedule is *declared* in the workers' code, or *saved* in the store by any process.

`definition` checks what the user gives, `timing` and `expression` find its ticks, and `calls` is the stored form of its
call. `state` is what the workers share. In each worker, `service` runs `firing`, which claims the ticks that are due
(with `declaring` and `overlap`), and `runs` enqueues them. `endings` records how the runs end, and `listing` shows the
schedules to users.
"""

from typing import TYPE_CHECKING

from bullwork.support import exports

if TYPE_CHECKING:
    from bullwork.schedule.definition import Schedule, ScheduleKeywords
    from bullwork.schedule.listing import ScheduleInfo, SchedulePage
else:
    __getattr__ = exports.on_first_use(
        __name__, {"definition": ["Schedule", "ScheduleKeywords"], "listing": ["ScheduleInfo", "SchedulePage"]}
    )

__all__ = ["Schedule", "ScheduleInfo", "ScheduleKeywords", "SchedulePage"]
