"""A replica, as routing sees it."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from aiokt.wire.protocol.endpoints import Caller, ignore


@dataclass(eq=False, slots=True)
class Destination:
    name: str
    caller: Caller
    address: str = ""
    in_flight: int = 0
    jobs: int = 0  # how many of those are jobs
    capacity: int = 0
    weight: float = 1.0
    processes: int = 1
    models: tuple[str, ...] = ()
    # The calls that wait for this replica alone. Only the router looks into them.
    pinned: OrderedDict[Any, None] = field(default_factory=OrderedDict)
    draining: bool = False
    on_drained: Callable[[], None] = ignore

    def release(self) -> None:
        self.in_flight -= 1
        if self.draining and not self.in_flight:
            self.on_drained()
