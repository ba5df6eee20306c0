"""Finding, starting and stopping the gateway on this machine."""

import asyncio
import contextlib
import os
import selectors
import signal
import socket
import subprocess
import time
from pathlib import Path
from typing import Any

from aiokt._client.connection.address import Address, GatewayStopped, trusting
from aiokt.wire.errors import Error, GatewayUnavailable, VersionMismatchError
from aiokt.wire.host import servers
from aiokt.wire.host.home import STOP_GRACE, GatewayRecord, LocalHome
from aiokt.wire.host.processes import Process
from aiokt.wire.storage.removal import remove_tree
from aiokt.wire.version import VERSION

_IDLE_EXIT = 600
_START_TIMEOUT = 120.0
_STOP_TIMEOUT = 45.0


class LocalLocator:
    """Gives the address of the gateway of one AIOKT_HOME, and starts it if need be."""

    def __init__(self, home: Path) -> None:
        self._home = LocalHome(home)

    async def locate(
        self, namespace: str, *, failed: Exception | None = None, resuming: bool = False
    ) -> Address:
        return await asyncio.to_thread(self._locate, suspect=failed is not None, resuming=resuming)

    def _locate(self, *, suspect: bool, resuming: bool) -> Address:
        home = self._home
        try:
            if resuming and home.is_stopped():  # before the lock, which would make a home that is gone anew
                raise GatewayStopped
            with home.lock("start"):
                gateway = _running(home)
                if gateway is not None and gateway.version != VERSION:
                    _retire(home, gateway)
                elif gateway is not None and suspect and _refuses_connections(gateway):
                    _await_exit(gateway)
                if resuming and home.is_stopped():
                    raise GatewayStopped
                return _address(home, _running(home) or _start(home))
        except (OSError, ValueError) as error:
            raise GatewayUnavailable(f"The local gateway in {home.root} cannot be used: {error}") from error


def gateway_status(home: Path) -> dict[str, Any] | None:
    """Describe the local gateway, if it is running. Never starts it."""
    local = LocalHome(home)
    if (gateway := _running(local)) is None:
        return None
    return {
        "pid": gateway.pid,
        "port": gateway.port,
        "url": gateway.url,
        "version": gateway.version,
        "log": str(local.log),
    }


def stop_gateway(home: Path) -> None:
    """Tear every local service down, and return once the gateway and all of its pods are gone."""
    local = LocalHome(home)
    if not local.root.is_dir():
        return
    with local.lock("start"):
        local.mark_stopped(True)
        if gateway := _running(local):
            try:
                _shut_down(local, gateway, if_idle=False)
            except (Error, OSError, ValueError):
                gateway.process.kill()
            if not gateway.process.wait(_STOP_TIMEOUT):
                gateway.process.kill()
        _stop_pods(local)
        remove_tree(local.services)
        remove_tree(local.pods)


def _running(home: LocalHome) -> GatewayRecord | None:
    gateway = home.gateway()
    return gateway if gateway is not None and gateway.process.alive() else None


def _address(home: LocalHome, gateway: GatewayRecord) -> Address:
    token = home.owner_token()
    if token is None:
        raise GatewayUnavailable(f"The local gateway's token is gone from {home.root}; run `kt local stop`")
    tls = None
    if gateway.certificate:
        # Its own certificate is the only one trusted, whichever host that names.
        tls = trusting(gateway.certificate)
        tls.check_hostname = False
    return Address(url=gateway.url, token=token, public_url=gateway.url, tls=tls)


def _start(home: LocalHome) -> GatewayRecord:
    with contextlib.suppress(FileNotFoundError):
        home.log.replace(home.log.with_suffix(".previous.log"))
    answer = _launch(home)
    gateway = _running(home)
    # Ours may have lost the home to one that was started by hand, and that one serves as well.
    if gateway is not None and answer is not None:
        return gateway
    if gateway is not None:
        gateway.process.kill()
    what = f"was not ready within {_START_TIMEOUT:.0f} s" if answer is None else "exited as it started"
    tail = servers.log_tail(home.log)
    with home.log.open("a") as log:  # on a full disk the gateway could not say why, and this error does
        log.write(f"aiokt: the gateway {what}\n")
    raise GatewayUnavailable(f"The local gateway {what}. The end of {home.log}:\n{tail}")


def _launch(home: LocalHome) -> bytes | None:
    """Gives the gateway's word that it is ready, nothing if it died, or None if it said nothing in time."""
    ours, theirs = socket.socketpair()
    with ours, selectors.DefaultSelector() as selector:
        with theirs, home.log.open("ab") as log:
            options = f"--backend local --detach --idle-exit {_IDLE_EXIT} --ready-fd {theirs.fileno()}"
            subprocess.run(
                [*servers.command("aiokt_gateway"), *options.split()],
                env={**servers.clean_environment(), "AIOKT_HOME": os.fspath(home.root.parent)},
                cwd=home.root,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        selector.register(ours, selectors.EVENT_READ)
        return ours.recv(16) if selector.select(_START_TIMEOUT) else None


def _refuses_connections(gateway: GatewayRecord) -> bool:
    """A gateway that lives and does not listen is on its way out."""
    try:
        socket.create_connection((gateway.host, gateway.port), timeout=5).close()
    except OSError as error:
        return isinstance(error, ConnectionError)
    return False


def _await_exit(gateway: GatewayRecord) -> None:
    if not gateway.process.wait(_STOP_TIMEOUT):
        raise GatewayUnavailable(f"The local gateway (pid {gateway.pid}) is stuck; run `kt local stop`")


def _retire(home: LocalHome, gateway: GatewayRecord) -> None:
    try:
        leaving = _shut_down(home, gateway, if_idle=True)
    except (Error, OSError):
        leaving = _refuses_connections(gateway)
    if not leaving:
        raise VersionMismatchError(
            f"This is aiokt {VERSION}, and the local gateway runs {gateway.version} and is in use. "
            f"Replace it and keep its services with `kill {gateway.pid}`, end them all with `kt local stop`, "
            "or set AIOKT_HOME to another directory."
        )
    _await_exit(gateway)


def _shut_down(home: LocalHome, gateway: GatewayRecord, *, if_idle: bool) -> bool:
    from aiokt._client.connection.shutdown import (
        ask_to_exit,  # slow to import, and a gateway can start without it
    )

    return ask_to_exit(_address(home, gateway), if_idle=if_idle, within=_STOP_TIMEOUT)


def _stop_pods(home: LocalHome) -> None:
    recorded = (Process(pod["pid"], pod["birth"]) for pod in home.pod_records().values() if pod)
    pods = [process for process in recorded if process.alive()]
    deadline = time.monotonic() + STOP_GRACE
    for pod in pods:
        pod.signal(signal.SIGTERM)
    for pod in pods:
        pod.wait(deadline - time.monotonic())
        pod.kill_session()
