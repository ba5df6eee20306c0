import time
from datetime import UTC, datetime, timedelta

import pytest

from aiokt._client.log_search import USUAL_TAIL, search_arguments


def since(value):
    return search_arguments(None, value, None, False)["since"]


@pytest.mark.parametrize("value", ["1h30m", "5400", 5400, timedelta(minutes=90)])
def test_since_is_how_long_ago(value):
    assert time.time() - 5400 <= since(value) <= time.time() - 5400


@pytest.mark.parametrize("value", ["2001-09-09T01:46:40Z", datetime(2001, 9, 9, 1, 46, 40, tzinfo=UTC)])
def test_since_is_a_time(value):
    assert since(value) == 1e9


@pytest.mark.parametrize("value", ["", "yesterday", "-1h", "2w", "2026-13-01", -1, 1.8e9, float("nan"), True])
def test_any_other_since_is_refused_with_examples(value):
    with pytest.raises(ValueError, match="since must be how long ago, such as 90s"):
        since(value)


def test_a_future_since_and_a_request_id_that_no_line_can_have_are_refused():
    with pytest.raises(ValueError, match="in the future"):
        since("2999-01-01")
    with pytest.raises(ValueError, match="request_id must be text"):
        search_arguments(None, None, "", False)
    with pytest.raises(ValueError, match="the first 200 characters"):
        search_arguments(None, None, "x" * 201, False)


def test_a_search_is_cut_only_by_a_tail_that_was_given():
    assert search_arguments(USUAL_TAIL, None, None, False) == {"tail": 100}
    assert search_arguments(USUAL_TAIL, None, "id", False) == {"request_id": "id", "tail": None}
    assert search_arguments(100, None, "id", False) == {"request_id": "id", "tail": 100}
