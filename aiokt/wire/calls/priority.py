"""Priorities: of the calls that wait, the one with the highest starts first."""

from typing import Any

from aiokt.wire.protocol.frames import HIGHEST_PRIORITY, LOWEST_PRIORITY


def checked_priority(name: str, value: Any) -> int:
    low, high = LOWEST_PRIORITY, HIGHEST_PRIORITY
    if isinstance(value, bool) or not isinstance(value, int) or not low <= value <= high:
        raise ValueError(f"{name} must be a whole number from {low} to {high}, not {value!r:.80}")
    return int(value)
