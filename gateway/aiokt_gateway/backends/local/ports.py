"""Ports for the frameworks of local gangs, which listen on every address and so cannot share one."""

import contextlib
import random
import socket
import weakref

from aiokt.wire.errors import ResourceNotAvailableError

_RANGE = range(20000, 32000)  # above Ray's workers' ports, and below those that systems hand out
_TRIES = 100


class PortBlock:
    """Consecutive TCP ports that were free, and that no gateway gives out again while this lives.

    The UDP ports of the same numbers are the lock: they are the machine's, and in no framework's way.
    """

    def __init__(self, count: int) -> None:
        for _ in range(_TRIES):
            first = random.choice(_RANGE[:-count])
            self.ports = range(first, first + count)
            with contextlib.suppress(OSError), contextlib.ExitStack() as locks:
                for port in self.ports:
                    locks.enter_context(socket.socket(type=socket.SOCK_DGRAM)).bind(("127.0.0.1", port))
                    with socket.socket() as probe:
                        probe.bind(("", port))
                weakref.finalize(self, locks.pop_all().close)
                return
        raise ResourceNotAvailableError(
            f"no {count} ports in a row are free from {_RANGE.start} to {_RANGE.stop}; give port="
        )
