"""All that the calls of one handle have in common, worked out once."""

import json
import os
from typing import TYPE_CHECKING, Protocol

from aiokt._client.client import AsyncClient
from aiokt._client.console.output import notice, printer_for
from aiokt._client.console.terminal import has_terminal
from aiokt._client.options import CallOptions
from aiokt._resources.logging_config import LoggingConfig
from aiokt.wire.protocol.frames import Options
from aiokt.wire.schema.status import MethodInfo, ServiceInfo

if TYPE_CHECKING:
    from aiokt._client.data.snapshots import Snapshot
    from aiokt._code.omissions import Omissions

_LISTENER = int.from_bytes(os.urandom(6)) + 1


class CalledService(Protocol):
    info: ServiceInfo | None
    client: AsyncClient | None
    stream_logs: bool
    stream_metrics: bool
    shown: LoggingConfig
    left_out: "Omissions | None"
    snapshot: "Snapshot | None"

    def signature(self, method: str) -> MethodInfo: ...


class CallPlan:
    """`patient` calls wait for a gateway that is away, as a map's do."""

    def __init__(
        self,
        service: CalledService,
        method: str,
        options: CallOptions,
        *,
        broadcast: bool = False,
        patient: bool = False,
    ) -> None:
        assert service.info is not None and service.client is not None
        self.info = info = service.info
        self.client = service.client
        self.left_out = service.left_out
        self.snapshot = snapshot = service.snapshot  # which lasts while a call has its plan
        self.method = method
        self.label = f"{info.name}.{method}" if method else info.name
        self.streams = service.signature(method).streams
        self.options = options
        self.line = info.name, options.priority  # where it waits in the client
        self.broadcast = broadcast
        self.patient = patient
        self.codec = options.serialization or info.serialization
        if not info.distribution and (options.workers or options.restart_procs):
            raise ValueError(
                f"workers and restart_procs are for distributed services, and {info.name} is not one; "
                "see Compute.distribute"
            )
        _check_addressing(options, broadcast=broadcast)
        if snapshot and (options.pdb or options.replay):
            raise ValueError("a pool's processes come and go, so it has no pdb=True or replay=True")
        wishes = options.stream_logs, service.shown.stream_logs, service.stream_logs
        logs = next(wish for wish in wishes if wish is not None)
        self.print_lines = printer_for(service.shown)
        self.metered = service.stream_metrics if options.stream_metrics is None else options.stream_metrics
        chosen = {
            "codec": self.codec != "msgpack" and self.codec,
            "logs": logs and _LISTENER,
            "priority": options.priority,
            "affinity": options.affinity,
            "model_id": options.model_id,
            "workers": options.workers and json.dumps(options.workers, separators=(",", ":")),
            "broadcast": broadcast,
            "partial": options.partial,
            "replica": options.replica,
            "session": options.session,
            "by_ref": options.by_ref and self.owner_of_results(),
            "code": snapshot and str(snapshot.name),
        }
        self.wire: Options = {name: value for name, value in chosen.items() if value}
        if info.distribution and options.restart_procs is not None:  # False overrides the service's own
            self.wire["restart_procs"] = options.restart_procs
        self.attended = self.wire  # for a call that someone waits on, which a job is not
        if options.run_timeout is not None:
            self.attended = self.wire | {"run_timeout": options.run_timeout}
        if has_terminal():
            self.attended = self.attended | {"terminal": True} | ({"pdb": True} if options.pdb else {})
        elif options.pdb:
            notice(f"skipped pdb=True for {self.label}: this process has no terminal")

    def owner_of_results(self) -> str:
        from aiokt._client.data.leases import owner_for

        if self.streams:
            raise TypeError(
                f"by_ref=True needs a target that returns a value, and {self.label} is a generator"
            )
        return owner_for(self.client, self.info.namespace)


def _check_addressing(options: CallOptions, *, broadcast: bool) -> None:
    if not broadcast and (options.partial or options.replay):
        raise ValueError(f"{'partial' if options.partial else 'replay'}=True goes only with broadcast()")
    if broadcast and options.session:
        raise ValueError("a session has one worker, so it cannot broadcast; use the handle that it came from")
    if options.replay and options.replica:
        raise ValueError("replay=True is for every worker, so it does not go with replica=")
