"""`kt.BroadcastWindow`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from aiokt.wire.schema.rules import require


@dataclass(frozen=True)
class BroadcastWindow:
    """Those who put and get tensors under it wait for each other, until any one of its conditions is met.

    For files nobody waits. Data always spreads among pods as a binary tree, and a state dict always travels
    as one value, so `fanout` and `pack` change nothing.
    """

    timeout: float | None = None  # seconds since the first came
    world_size: int | None = None  # how many have come, putters included
    ips: Sequence[str] | None = None  # pods at all of these have come
    group_id: str | None = None  # by default, the key
    fanout: int | None = None
    pack: bool = False

    def __post_init__(self) -> None:
        timeout, ips = self.timeout, self.ips
        require(
            timeout is not None or self.world_size is not None or bool(ips),
            "a BroadcastWindow needs a timeout, a world_size or ips, or it would never close",
        )
        require(
            timeout is None or (type(timeout) in (int, float) and 0 <= timeout < math.inf),
            f"timeout must be a number of seconds, not {timeout!r:.80}",
        )
        for name, count in ("world_size", self.world_size), ("fanout", self.fanout):
            is_count = count is None or (type(count) is int and count > 0)
            require(is_count, f"{name} must be a whole number above 0, not {count!r:.80}")
        require(
            ips is None or (isinstance(ips, list | tuple) and all(isinstance(each, str) for each in ips)),
            f"ips must be a list of addresses, not {ips!r:.80}",
        )
        require(isinstance(self.group_id, str | None), f"group_id must be text, not {self.group_id!r:.80}")
