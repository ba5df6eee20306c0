"""A job's limits, and its values as they are stored: one blob each, which only the two ends open."""

from aiokt.wire.codecs import Payload, plain
from aiokt.wire.errors import LimitExceeded

VALUE_LIMIT = 16 * 1024**2  # for the arguments, and for what each pod returns


def check_value(what: str, size: int) -> None:
    if size > VALUE_LIMIT:
        raise LimitExceeded(
            f"a job's {what} may hold at most {VALUE_LIMIT >> 20} MiB, not {size / 1024**2:.1f}; "
            "put the data on a volume and pass its path"
        )


def seal(what: str, payloads: dict[int | None, Payload]) -> bytes:
    """The keys are ranks, or None for a value that has no rank."""
    sealed = plain.pack(list(payloads.items()))
    check_value(what, len(sealed))
    return sealed


def unseal(sealed: bytes) -> dict[int | None, Payload]:
    return dict(plain.unpack(sealed))
