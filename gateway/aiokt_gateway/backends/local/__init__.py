"""The local backend: pods are processes on this machine, and all state is under `$AIOKT_HOME/local`."""

import contextlib
import os
import socket
from collections.abc import Iterator

from aiokt.wire.errors import Error
from aiokt.wire.host.home import GatewayRecord, LocalHome
from aiokt.wire.host.processes import Process
from aiokt.wire.host.servers import listen
from aiokt.wire.version import VERSION
from aiokt_gateway.backends.local.backend import LocalBackend
from aiokt_gateway.backends.local.stores import TokenFile
from aiokt_gateway.settings import GatewaySettings
from aiokt_gateway.tasks import Tasks

_LOOPBACK_FOR = {"0.0.0.0": "127.0.0.1", "::": "::1"}


@contextlib.contextmanager
def occupy(
    home: LocalHome, settings: GatewaySettings, tasks: Tasks, host: str, port: int | None
) -> Iterator[tuple[LocalBackend, socket.socket]]:
    """Become the one gateway of `home`. With no `port`, the last one is kept if it is free,
    since workers and users hold URLs that name it."""
    with contextlib.ExitStack() as held:
        try:
            held.enter_context(home.lock("gateway", wait=False))
        except BlockingIOError:
            raise Error(
                f"a gateway is already running in {home.root}; "
                "end it with `kt local stop`, or set AIOKT_HOME to another directory"
            ) from None
        last = home.gateway()
        wanted = port if port is not None else last.port if last else 0
        listener = held.enter_context(listen(host, wanted, or_any_port=port is None))
        tokens = TokenFile(home)
        address, port = listener.getsockname()[:2]
        record = GatewayRecord(
            pid=os.getpid(),
            birth=Process.of(os.getpid()).birth,
            host=_LOOPBACK_FOR.get(address, address),
            port=port,
            version=VERSION,
            certificate=str(settings.tls_cert) if settings.tls_cert else None,
        )
        home.save_gateway(record)
        yield LocalBackend(home, settings, record.url, tokens, tasks), listener
