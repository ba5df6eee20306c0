import pytest

from aiokt.wire.backoff import backoff


@pytest.mark.parametrize(("failures", "limit"), [(0, 0), (1, 0.1), (2, 0.2), (5, 1.6), (8, 10), (10**9, 10)])
def test_pauses_double_up_to_the_longest_and_are_spread(failures, limit):
    pauses = {backoff(failures, 0.1, 10) for _ in range(200)}
    assert limit / 2 <= min(pauses) <= max(pauses) <= limit
    assert len(pauses) > 100 or not failures
