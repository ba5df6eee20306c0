"""Where one caller's calls enter a namespace, whether it is a client's session or the gateway itself."""

from functools import partial
from typing import Any

from aiokt.wire.calls.operations import PEER, OperationRunner
from aiokt.wire.errors import AuthError, GatewayUnavailable, ProtocolError
from aiokt.wire.protocol.endpoints import Callee, Caller, join
from aiokt.wire.protocol.frames import Frame
from aiokt_gateway.routes.auth import Principal
from aiokt_gateway.routes.operations.registry import OperationContext, perform
from aiokt_gateway.routes.spans import Spans
from aiokt_gateway.routes.state import GatewayState
from aiokt_gateway.service_key import ServiceKey


class CallIngress:
    def __init__(self, context: OperationContext, same_host: bool = False) -> None:
        self._same_host = same_host
        self.context = context
        self.callee = Callee(self._on_call)
        self.callee.on_note = self.on_note
        self._gateway = context.gateway
        self._may_debug = context.principal.scope == "deploy"  # a debugger runs any code
        self._spans: Spans | None = None
        self._routers = context.gateway.controller.routers(context.namespace)
        self._operation_runner = OperationRunner(partial(perform, context))

    def _on_call(self, callee: Callee, frame: Frame) -> None:
        router = self._routers.get(frame[2])
        # What a running call asks for is let in to the end, or it could never finish.
        if self._gateway.draining and "via" not in frame[5]:
            callee.note("stopping", frame[2])
            callee.fail(frame[1], GatewayUnavailable("the gateway is stopping"), unstarted=True)
        elif "job" in frame[5] and self.context.session is not None:
            callee.fail(frame[1], ProtocolError("only the gateway sets the option 'job'; use jobs.spawn"))
        elif not self._may_debug and frame[5].pop("terminal", False) and "pdb" in frame[5]:
            callee.fail(frame[1], AuthError("pdb=True needs a token of scope deploy", status_code=403))
        elif router is not None:
            if "spans" in frame[5]:
                self._spans = self._spans or Spans(callee)
                self._spans.begin(frame)
            if self._same_host:
                frame[5]["shared"] = True
            router.submit(callee, frame)
        elif frame[2] == PEER:
            self._operation_runner.start(callee, frame)
        else:
            callee.fail(
                frame[1], self._gateway.controller.not_found(ServiceKey(self.context.namespace, frame[2]))
            )

    def on_note(self, topic: str, data: Any) -> None:
        match topic, data:
            case "backlog", [str(service), int(calls)] if calls >= 0:
                if router := self._routers.get(service):
                    router.set_backlog(self.callee, calls)
            case "backlog", _:
                raise ProtocolError("a backlog is [service, calls]")

    def close(self) -> None:
        for router in self._routers.values():
            router.backlogs.pop(self.callee, None)


def own_caller(gateway: GatewayState, namespace: str) -> Caller:
    """A way in for the gateway's own calls. It needs no token, and may only call."""
    caller = Caller()
    context = OperationContext(gateway, Principal("gateway", namespace, "call", ""), namespace)
    join(caller, CallIngress(context).callee)
    return caller
