"""The options of a call, checked when they are given."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypedDict

from aiokt.wire.calls.priority import checked_priority
from aiokt.wire.errors import SerializationError

Serialization = Literal["msgpack", "json", "pickle"]

# kubetorch's keywords. A call takes them as options, unless the target has such a parameter.
RESERVED = frozenset(
    {"async_", "serialization", "stream_logs", "stream_metrics", "pdb", "debug", "workers", "restart_procs"}
)
_TEXT_LIMIT = 1024
_FEATURES = dict.fromkeys(("replica", "partial", "replay"), "pinning")
_FEATURES |= dict.fromkeys(("priority", "run_timeout"), "queueing") | {"by_ref": "data"}


class Given(TypedDict, total=False):
    timeout: float | None
    retries: int
    retry_on: type[Exception] | Sequence[type[Exception]]
    backoff: tuple[float, float] | None
    run_timeout: float | None
    priority: int | None
    delay: float | None
    serialization: Serialization | None
    stream_logs: bool | None
    stream_metrics: bool | None
    request_id: str | None
    affinity: str | int | None
    model_id: str | None
    job_id: str | None
    workers: str | Sequence[int | str] | None
    restart_procs: bool | None
    pdb: bool | None
    replica: str | None
    partial: bool | None
    replay: bool | None
    by_ref: bool | None


@dataclasses.dataclass(frozen=True)
class CallOptions:
    timeout: float | None = None
    retries: int = 0
    retry_on: tuple[type[Exception], ...] = ()
    backoff: tuple[float, float] | None = None
    run_timeout: float | None = None
    priority: int = 0
    delay: float = 0.0
    serialization: str | None = None
    stream_logs: bool | None = None
    stream_metrics: bool | None = None
    request_id: str | None = None
    affinity: str | None = None
    model_id: str | None = None
    job_id: str | None = None
    workers: str | list[int | str] | None = None
    restart_procs: bool | None = None
    pdb: bool | None = None
    replica: str | None = None
    partial: bool = False
    replay: bool | None = None
    by_ref: bool = False
    session: str | None = None  # the life of a worker in `replica`. Only session() sets it

    @property
    def needs(self) -> dict[str, str]:
        """What a gateway's welcome must name, or else it would ignore an option; and that option."""
        return {feature: f"options({name}=)" for name, feature in _FEATURES.items() if vars(self)[name]}

    def updated(self, given: dict[str, Any]) -> "CallOptions":
        """None puts an option back to its default."""
        values = dict(vars(self))
        for name, value in given.items():
            if name not in _CHECKS:
                raise TypeError(f"there is no call option {name!r}. The options are {', '.join(_CHECKS)}")
            values[name] = getattr(CallOptions, name) if value is None else _CHECKS[name](name, value)
        if self.session is not None and (values["replica"] != self.replica or values["affinity"]):
            raise ValueError("a session's calls go to its own worker, so it takes no replica or affinity")
        return CallOptions(**values)

    def dump(self) -> dict[str, Any]:
        """As data that every codec can hold."""
        from aiokt.wire.codecs import classes

        data = {name: value for name, value in vars(self).items() if value != getattr(CallOptions, name)}
        if self.retry_on:
            data["retry_on"] = [list(classes.name_of(kind)) for kind in self.retry_on]
        return data

    @classmethod
    def load(cls, data: dict[str, Any]) -> "CallOptions":
        from aiokt.wire.codecs import classes

        # No error can arrive as a class that this process lacks, so that one needs no entry.
        kinds = [kind for name in data.get("retry_on", ()) if (kind := classes.find(*name))]
        given = {**data, "retry_on": kinds}
        session = given.pop("session", None)
        return dataclasses.replace(cls().updated(given), session=session and _text("session", session))


def whole_number(name: str, value: Any, least: int = 0) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise ValueError(f"{name} must be a whole number, {least} or more, not {value!r}")
    return int(value)


def codec_name(name: str, value: Any) -> str:
    if value not in ("msgpack", "json", "pickle"):
        raise SerializationError(f"{name} must be 'msgpack', 'json' or 'pickle', not {value!r}")
    return str(value)


def _seconds(name: str, value: Any) -> float | None:
    if isinstance(value, bool) or not isinstance(value, int | float) or math.isnan(value):
        raise ValueError(f"{name} must be a number of seconds, or None for no limit, not {value!r}")
    return None if value == math.inf else float(value)


def _run_timeout(name: str, value: Any) -> float | None:
    if (seconds := _seconds(name, value)) is not None and seconds <= 0:
        raise ValueError(f"{name} must be more than 0 seconds, or None for no limit, not {value!r}")
    return seconds


def _is_pause(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < math.inf


def _delay(name: str, value: Any) -> float:
    if not _is_pause(value):
        raise ValueError(f"{name} must be a number of seconds, 0 or more, not {value!r:.80}")
    return float(value)


def _backoff(name: str, value: Any) -> tuple[float, float]:
    is_pair = isinstance(value, list | tuple) and len(value) == 2
    if not (is_pair and all(map(_is_pause, value)) and value[0] <= value[1]):
        raise ValueError(
            f"{name} must be the first pause and the longest, in seconds, such as (1, 300), not {value!r:.80}"
        )
    return float(value[0]), float(value[1])


def _exceptions(name: str, value: Any) -> tuple[type[Exception], ...]:
    kinds = tuple(value) if isinstance(value, list | tuple | set | frozenset) else (value,)
    if not all(isinstance(kind, type) and issubclass(kind, Exception) for kind in kinds):
        raise TypeError(f"{name} must be an exception class or a list of them, not {value!r}")
    return kinds


def _flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return value


def _text(name: str, value: Any) -> str:
    if not isinstance(value, str) or not 0 < len(value) <= _TEXT_LIMIT:
        raise ValueError(f"{name} must be text of 1 to {_TEXT_LIMIT} characters, not {value!r:.80}")
    return str.__str__(value)


def _key(name: str, value: Any) -> str:
    import uuid

    return _text(name, str(value) if isinstance(value, int | uuid.UUID) else value)


def _workers(name: str, value: Any) -> str | list[int | str]:
    if isinstance(value, str):
        return _text(name, value)
    items = list(value) if isinstance(value, list | tuple | range) else []
    if not items or any(type(item) not in (int, str) for item in items):
        raise ValueError(
            f"Invalid worker specification {value!r:.80}: {name} must be 'any', 'ready', "
            "or a list of node indexes or addresses"
        )
    return items


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "timeout": _seconds,
    "retries": whole_number,
    "retry_on": _exceptions,
    "backoff": _backoff,
    "run_timeout": _run_timeout,
    "priority": checked_priority,
    "delay": _delay,
    "serialization": codec_name,
    "stream_logs": _flag,
    "stream_metrics": _flag,
    "request_id": _text,
    "affinity": _key,
    "model_id": _text,
    "job_id": _text,
    "workers": _workers,
    "restart_procs": _flag,
    "pdb": _flag,
    "replica": _text,
    "partial": _flag,
    "replay": _flag,
    "by_ref": _flag,
}


def if_set(**flags: object) -> dict[str, bool]:
    """An operation's flags, without those that are off, which an earlier gateway would refuse."""
    for name, value in flags.items():
        if not isinstance(value, bool):
            raise TypeError(f"{name} must be True or False, not {value!r:.80}")
    return {name: True for name, value in flags.items() if value}
