import math

import pytest

from aiokt_gateway.control.load_history import KEPT_SECONDS, SAMPLE_EVERY, LoadHistory, Reading
from aiokt_gateway.routing.stats import CallStats


def reading(time, calls, restarts=0):
    return Reading(time, calls, calls / 10, 0, restarts, 3, 0, 1, 1, 0.5, 2**30, math.nan, math.nan)


def filled(seconds, start=1.8e9):
    history = LoadHistory(start)
    for step in range(int(seconds / SAMPLE_EVERY) + 1):
        elapsed = step * SAMPLE_EVERY
        history.add(reading(start + elapsed, 1e9 + 20 * elapsed, restarts=7), CallStats().latency_counts)
    return history


def test_points_have_rates_and_only_the_last_quarter_of_an_hour_is_kept():
    history = filled(3600)
    first, *points = history.points(0)
    assert points[-1]["time"] - first["time"] == KEPT_SECONDS - SAMPLE_EVERY
    assert {(each["calls"], each["errors"], each["gpu"], each["p50"]) for each in points} == {
        (20, 2, None, None)
    }
    assert history.points(points[-2]["time"]) == points[-1:]


def test_totals_go_back_as_far_as_is_known_and_not_to_restarts_under_an_earlier_gateway():
    now = (old := filled(3600))[len(old) - 1]
    assert [now.calls - old.before(now, seconds).calls for seconds in (60, KEPT_SECONDS)] == [1200, 17_960]
    for young in filled(10), LoadHistory(0):
        assert (young.before(now, 60).calls, young.before(now, 60).restarts) == (0, 7)


def test_a_new_gateway_takes_a_rate_over_all_the_time_in_which_it_has_counted():
    history, now = LoadHistory(100), reading(108, 160)
    history.add(reading(106, 120), CallStats().latency_counts)
    for each in history, LoadHistory(100):
        then = each.before(now, 10)
        assert (now.calls - then.calls) / (now.time - then.time) == 20


def test_quantiles_are_of_the_last_ten_seconds():
    history, counts = LoadHistory(0), CallStats().latency_counts
    counts[81] = 100  # from 1 to 1.1 s
    for step in range(8):
        history.add(reading(1 + step * SAMPLE_EVERY, 100), counts)
    assert [point["p99"] for point in history.points(0)] == [pytest.approx(1.05)] * 5 + [None] * 3


def test_a_clock_that_is_put_back_leaves_the_points_in_order():
    history = filled(60)
    history.add(reading(1.8e9 + 30, 2e9), CallStats().latency_counts)
    assert [point["time"] - 1.8e9 for point in history.points(0)] == list(range(0, 31, 2))
