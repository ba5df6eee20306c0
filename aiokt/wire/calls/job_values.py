"""A job's limits, and its values as they are stored: one blob each, which only the two ends open."""

from collections.abc import Iterable, Mapping
from typing import Any

from aiokt.wire.codecs import Payload, plain
from aiokt.wire.errors import LimitExceeded

VALUE_LIMIT = 16 * 1024**2  # for the arguments, and for what each pod returns
_FRAMING = 32

# In place of a result's payload: an object's id and size, and whether a ref was asked for.
StoredResult = list[Any]


def check_value(what: str, size: int) -> None:
    if size > VALUE_LIMIT:
        raise LimitExceeded(
            f"a job's {what} may hold at most {VALUE_LIMIT >> 20} MiB, not {size / 1024**2:.1f}; "
            "pass a kt.ref in place of what is large"
        )


def is_too_large(payloads: Iterable[Payload]) -> bool:
    """Whether they go to the data store instead."""
    parts = [part for payload in payloads for part in ([payload] if isinstance(payload, bytes) else payload)]
    return sum(len(part) + _FRAMING for part in parts) > VALUE_LIMIT


def is_stored(payload: Payload | StoredResult) -> bool:
    return isinstance(payload, list) and isinstance(payload[0], str)


def seal(what: str, payloads: Mapping[int | None, Payload | StoredResult]) -> bytes:
    """The keys are ranks, or None for a value that has no rank."""
    sealed = plain.pack(list(payloads.items()))
    check_value(what, len(sealed))
    return sealed


def unseal(sealed: bytes) -> dict[int | None, Any]:
    return dict(plain.unpack(sealed))
