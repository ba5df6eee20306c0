"""What a client and the gateway agree on about a batch."""

from dataclasses import dataclass, field
from typing import Any, Final, Literal

ITEM_LIMIT: Final = 10_000_000
VALUE_LIMIT: Final = 16 * 1024**2  # of one item's arguments, and of its result
# A run is the inputs that are sent and stored together. Its last one may take it past its bytes.
RUN_ITEMS: Final = 2000
RUN_BYTES: Final = 1024**2
_NAME_LIMIT = 200

BatchState = Literal["receiving", "running", "succeeded", "failed", "cancelled"]


@dataclass(frozen=True)
class BatchSettings:
    options: dict[str, Any] = field(default_factory=dict)  # of each item's call
    retries: int = 0
    retry_on: tuple[str, ...] = ()
    backoff: tuple[float, ...] = ()  # the first pause and the longest, if not the usual ones

    @property
    def codec(self) -> str:
        return str(self.options.get("codec", "msgpack"))


@dataclass(frozen=True)
class BatchProgress:
    """The five counts after `total` add up to it."""

    state: BatchState
    total: int  # it grows until `has_all_inputs`
    queued: int
    running: int
    succeeded: int
    failed: int
    cancelled: int
    has_all_inputs: bool
    size: int  # the bytes that its inputs and results take up
    trouble: str | None = None  # why it does not get on

    @property
    def has_ended(self) -> bool:
        return self.state not in ("receiving", "running")


def check_batch_name(name: object) -> None:
    if not (isinstance(name, str) and 0 < len(name) <= _NAME_LIMIT and name.isprintable()):
        raise ValueError(f"a batch's name must be 1 to {_NAME_LIMIT} printable characters, not {name!r:.100}")
