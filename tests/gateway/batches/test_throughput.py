import pytest

from aiokt_gateway.batches.throughput import Throughput


def test_the_rate_follows_a_change_within_half_a_minute():
    throughput = Throughput(0.0)
    assert throughput.per_second(5.0) is None
    for tenth in range(1, 1001):
        throughput.count(100 if tenth <= 600 else 1, tenth / 10)
    assert throughput.per_second(100.0) == pytest.approx(10)


def test_slow_items_have_a_rate_between_their_endings_and_it_falls_when_they_stop():
    throughput = Throughput(0.0)
    for number in range(1, 31):
        throughput.count(1, number * 600.0)
    assert throughput.per_second(18_300.0) == pytest.approx(1 / 600, rel=0.1)
    assert throughput.per_second(36_000.0) < 1 / 2000
