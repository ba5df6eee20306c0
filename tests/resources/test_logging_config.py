import pytest

import aiokt as kt
from aiokt._resources.logging_config import LevelFilter

LINES = [
    "printed",
    "2026-01-02 03:04:05,678 | INFO | no ERROR here",
    "WARNING:root:low on memory",
    "  by 3 GiB",
    "printed again",
    "Traceback (most recent call last):",
    '  File "a.py", line 1',
    "ValueError: bad",
    "after",
    "[CRITICAL] down",
]


@pytest.mark.parametrize(
    ("level", "shown"),
    [("info", range(10)), ("warning", [2, 3, 5, 6, 7, 9]), ("error", [5, 6, 7, 9]), ("critical", [9])],
)
def test_a_level_hides_what_is_below_it(level, shown):
    passes = LevelFilter(level).passes
    assert [number for number, line in enumerate(LINES) if passes("pod", line)] == list(shown)


def test_a_compute_takes_a_config_or_its_keys():
    assert kt.Compute(logging_config={"level": "ERROR"}).logging_config == kt.LoggingConfig(level="error")
    with pytest.raises(ValueError, match="levle"):
        kt.Compute(logging_config={"levle": "error"})
    with pytest.raises(ValueError, match="loud"):
        kt.LoggingConfig(level="loud")
