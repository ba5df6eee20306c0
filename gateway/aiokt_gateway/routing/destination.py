"""A replica, as routing sees it."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from aiokt.wire.protocol.endpoints import Caller, ignore

if TYPE_CHECKING:
    from aiokt_gateway.routing.router import RoutedCall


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
    pinned: "OrderedDict[RoutedCall, None]" = field(
        default_factory=OrderedDict
    )  # waiting for this replica alone
    draining: bool = False
    on_drained: Callable[[], None] = ignore

    def release(self) -> None:
        self.in_flight -= 1
        if self.draining and not self.in_flight:
            self.on_drained()
