"""`kt.LoggingConfig`: which of a service's lines its deployer sees, and how."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from aiokt._resources import values
from aiokt.wire.schema.rules import check_choice, require

LEVELS = ("debug", "info", "warning", "error", "critical")

_HEAD = 100  # characters, in which a format has put the level
_MARK = re.compile(
    r"\b(DEBUG|INFO|WARN(?:ING)?|ERROR|CRITICAL|FATAL)\b|^(Traceback) \(most recent call last\)"
)
_RANKS = {level.upper(): rank for rank, level in enumerate(LEVELS)} | {"WARN": 2, "FATAL": 4, "Traceback": 3}
_PLAIN = LEVELS.index("info")


@dataclass(frozen=True, kw_only=True)
class LoggingConfig:
    """The last five are kubetorch's, and change nothing: a call's lines always come before its result."""

    stream_logs: bool | None = None
    level: str = "info"
    include_events: bool = True
    include_name: bool = True
    include_system_logs: bool = False
    grace_period: float = 2.0
    poll_timeout: float = 1.0
    grace_poll_timeout: float = 0.5
    shutdown_grace_period: float = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "level", level_named(self.level, "level"))
        for name in "include_events", "include_name", "include_system_logs":
            values.flag(getattr(self, name), name)
        if self.stream_logs is not None:
            values.flag(self.stream_logs, "stream_logs")


def level_named(given: object, what: str) -> str:
    level = getattr(given, "value", given)  # kubetorch has an enum
    check_choice(level := level.lower() if isinstance(level, str) else level, what, LEVELS)
    return str(level)


def parse_logging_config(value: Any, what: str) -> LoggingConfig:
    if isinstance(value, LoggingConfig):
        return value
    require(isinstance(value, Mapping), f"{what} must be a kt.LoggingConfig, not {value!r:.80}")
    for key in value:
        check_choice(key, f"a key of {what}", [each.name for each in fields(LoggingConfig)])
    return LoggingConfig(**value)


class LevelFilter:
    """Lines are plain text, so a level is known by its name. A traceback goes with the record before it."""

    def __init__(self, level: str) -> None:
        self._least = LEVELS.index(level)
        self._latest: dict[str, tuple[int, bool]] = {}  # by source: a rank, and whether in a traceback

    def passes(self, source: str, line: str) -> bool:
        if self._least <= _PLAIN:  # a worker writes DEBUG records only if its code has asked for them
            return True
        rank, in_traceback = self._latest.pop(source, (_PLAIN, False))
        if in_traceback or line[:1].isspace():
            in_traceback &= line[:1].isspace()  # its last line names the exception
        elif found := _MARK.search(line, 0, _HEAD):
            in_traceback = bool(found[2])
            rank = max(rank, _RANKS[found[2]]) if in_traceback else _RANKS[found[1]]
        else:
            rank = _PLAIN
        if rank != _PLAIN:
            self._latest[source] = rank, in_traceback
        return rank >= self._least
