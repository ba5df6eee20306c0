"""When schedules are due."""

from datetime import datetime

import pytest

from aiokt.wire.schema.schedules import ScheduleSpec
from aiokt.wire.schema.timetable import Timetable
from aiokt_gateway.jobs.scheduler import is_due, plan_for
from aiokt_gateway.service_key import ServiceKey
from aiokt_gateway.store.schedules import StoredSchedule

KEY = ServiceKey("default", "work")
DAY, YEAR = 86400, 365 * 86400


def at(text):
    return datetime.fromisoformat(text).timestamp()


@pytest.mark.parametrize(
    ("cron", "after", "runs"),
    [
        ("30 2 * * *", "03-28T12:00+01", ["03-29T03:00+02", "03-30T02:30+02"]),
        ("0,30 2,3 * * *", "03-29T01:00+01", ["03-29T03:00+02", "03-29T03:30+02", "03-30T02:00+02"]),
        ("30 2 * * *", "10-25T00:00+02", ["10-25T02:30+02", "10-26T02:30+01"]),
        ("30 2 * * *", "10-25T02:10+01", ["10-26T02:30+01"]),
        ("30 * * * *", "10-25T02:00+02", ["10-25T02:30+02", "10-25T02:30+01", "10-25T03:30+01"]),
        ("30 * * * *", "03-29T01:00+01", ["03-29T01:30+01", "03-29T03:30+02"]),
        (" @Daily", "07-01T00:00+02", ["07-02T00:00+02"]),
    ],
)
def test_a_fixed_time_runs_once_a_day_and_an_interval_keeps_its_pace(cron, after, runs):
    ticks = Timetable(cron, "europe/paris").after(at(f"2026-{after}"))
    assert [next(ticks) for _ in runs] == [at(f"2026-{run}") for run in runs]


@pytest.mark.parametrize(
    ("cron", "zone", "complaint"),
    [
        ("0 24 * * *", "UTC", "bad hour"),
        ("0 3 * *", "UTC", "wrong number of fields"),
        ("", "UTC", "wrong number of fields"),
        ("0 0 30 2 *", "UTC", "bad day-of-month"),
        ("0 0 */31 * 1#2", "UTC", "no day"),
        ("0 0 * * *", "Paris", "did you mean 'Europe/Paris'"),
        ("0 0 * * *", "../../etc/passwd", "no time zone"),
        ("0 0 * * *", "localtime", "no time zone"),
    ],
)
def test_what_is_no_time_is_refused(cron, zone, complaint):
    with pytest.raises(ValueError, match=complaint):
        Timetable(cron, zone)


@pytest.mark.parametrize(
    ("cron", "late", "ticks", "following"),
    [
        ("* * * * *", 1, [0], 60),
        ("* * * * *", 130, [0, 60, 120], 180),
        ("*/5 * * * *", YEAR + 1, [0, YEAR - 300, YEAR], YEAR + 300),
        ("0 0 * * *", 3.5 * DAY, [0], 4 * DAY),
    ],
)
def test_recent_ticks_are_caught_up_and_older_ones_share_a_run(cron, late, ticks, following):
    schedule = StoredSchedule(KEY, ScheduleSpec("s", cron, ""), DAY, 0)
    plan = plan_for(schedule, DAY + late)
    assert ([tick - DAY for tick in plan.ticks], plan.next_tick - DAY) == (ticks, following)


def test_a_clock_that_goes_back_repeats_no_tick_and_one_that_was_far_ahead_stalls_nothing():
    assert not is_due(DAY + 60, DAY, now=DAY - 3600)
    schedule = StoredSchedule(KEY, ScheduleSpec("s", "* * * * *", ""), YEAR + 60, YEAR)
    assert is_due(schedule.next_tick, schedule.planned, now=DAY)
    assert plan_for(schedule, DAY) == ([], DAY + 60, DAY)
