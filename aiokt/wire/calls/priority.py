"""Priorities: of the calls that wait, the one with the highest starts first."""

from typing import Any

LOWEST, HIGHEST = -100, 100


def checked_priority(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not LOWEST <= value <= HIGHEST:
        raise ValueError(f"{name} must be a whole number from {LOWEST} to {HIGHEST}, not {value!r:.80}")
    return int(value)
