"""Where one caller's calls enter a namespace, whether it is a client's session or the gateway itself."""

from functools import partial
from typing import Any

from aiokt.wire.calls.operations import PEER, OperationRunner
from aiokt.wire.calls.relay import Relay
from aiokt.wire.errors import AuthError, CallLost, GatewayUnavailable, ProtocolError
from aiokt.wire.protocol.endpoints import Caller, join
from aiokt.wire.protocol.frames import Frame, Options
from aiokt_gateway.control.shard import Shard
from aiokt_gateway.routes.api_keys.gate import ApiKeyGate
from aiokt_gateway.routes.auth import Principal, pool_refusal
from aiokt_gateway.routes.operations.context import OperationContext
from aiokt_gateway.routes.operations.performing import perform
from aiokt_gateway.routes.state import GatewayState
from aiokt_gateway.routing.origin import Origin
from aiokt_gateway.routing.router import ServiceRouter
from aiokt_gateway.routing.spans import Spans


class CallIngress:
    def __init__(self, context: OperationContext, same_host: bool = False, name: str | None = None) -> None:
        """A caller with a `name` can resume its calls under the next gateway."""
        assert context.shard is not None
        self._same_host = same_host
        self.context = context
        self.shard = context.shard
        key = context.principal.api_key
        self.callee = Origin(
            self.shard.origins, self._on_call if key is None else self._on_limited_call, name
        )
        context.onward.on_note = self._pass_back
        self.callee.on_note = self.on_note
        self._gateway = context.gateway
        self._may_debug = context.principal.scope == "deploy"  # a debugger runs any code
        # The gateway's own calls have code only if they are jobs or batches, whose makers were checked.
        self._may_only_call = not self._may_debug and context.session is not None
        self._routers = self.shard.routers(context.namespace)
        self._operation_runner = OperationRunner(partial(perform, context))
        self._gate = None
        if key is not None:
            services, over_http = context.gateway.controller, context.session is None
            self._gate = ApiKeyGate(key, self.callee, services, context.namespace, over_http=over_http)

    def _on_limited_call(self, callee: Origin, frame: Frame) -> None:
        assert self._gate is not None
        if frame[2] == PEER:
            self._gate.watch_operation(frame[1])
        elif not self._gate.admit(frame, is_here=frame[2] in self._routers):
            return
        self._on_call(callee, frame)

    def _on_call(self, callee: Origin, frame: Frame) -> None:
        router = self._routers.get(frame[2])
        if self._gateway.draining and self._would_delay_stop(router, frame[5]):
            callee.note("stopping", frame[2])
            callee.fail(frame[1], GatewayUnavailable("the gateway is stopping"), unstarted=True)
        elif "job" in frame[5] and self.context.session is not None:
            callee.fail(frame[1], ProtocolError("only the gateway sets the option 'job'; use jobs.spawn"))
        elif not self._may_debug and frame[5].pop("terminal", False) and "pdb" in frame[5]:
            callee.fail(frame[1], AuthError("pdb=True needs a token of scope deploy", status_code=403))
        elif self._may_only_call and "code" in frame[5]:
            callee.fail(frame[1], pool_refusal())
        elif router is not None:
            if "spans" in frame[5]:
                callee.spans = callee.spans or Spans(callee)
                callee.spans.begin(frame)
            if self._same_host:
                frame[5]["shared"] = True
            if "resume" in frame[5]:
                self._resume(frame)
            else:
                router.submit(callee, frame)
        elif "resume" in frame[5]:
            self._resume(frame)
        elif frame[2] == PEER:
            self._operation_runner.start(callee, frame)
        elif (shard := self.context.elsewhere(frame[2])) is not None:
            Relay(callee, frame).forward(self.context.onward.for_calls(shard))
        else:
            error = self.context.not_found(frame[2])
            callee.fail(frame[1], error, unstarted=isinstance(error, GatewayUnavailable))

    def _pass_back(self, topic: str, data: Any) -> None:
        if topic in ("limit", "share", "room", "stopping"):
            self.callee.note(topic, data)

    def _would_delay_stop(self, router: ServiceRouter | None, options: Options) -> bool:
        """Such a call is turned back, and its caller sends it to the next gateway. HTTP callers cannot."""
        if "via" in options or "resume" in options:  # a running call could never finish without it
            return False
        if self.context.session is None:
            return "job" in options
        return (
            self._gateway.stop_replicas
            or self.callee.name is None
            or not (router is None or router.can_resume)
        )

    def _resume(self, frame: Frame) -> None:
        service = self._gateway.controller.running(self.context.key(frame[2]))
        if not self.callee.returning:
            self.callee.fail(frame[1], ProtocolError("calls are resumed only at the start of a session"))
        elif service is None or service.key not in self.shard:
            why = f"the call may or may not have run: the new gateway has no service {frame[2]!r:.100}"
            self.callee.fail(frame[1], CallLost(why))
        else:
            service.resumer.resume(self.callee, frame)

    def on_note(self, topic: str, data: Any) -> None:
        match topic, data:
            case "backlog", _ if self._gate:
                pass  # the autoscaler would believe it, whatever the key's limits are
            case "backlog", [str(service), int(calls)] if calls >= 0:
                if router := self._routers.get(service):
                    router.set_backlog(self.callee, calls)
                elif (shard := self.context.elsewhere(service)) is not None:
                    self.context.onward.note(shard, topic, data)
            case "backlog", _:
                raise ProtocolError("a backlog is [service, calls]")
            case "receipt", _:
                self.callee.take_receipt()
            case "resumed", _ if self.callee.returning:
                self.callee.returning = False
                for resumed in self.context.services():
                    if resumed.resumer.has_unclaimed:
                        resumed.wake()

    def close(self, *, for_good: bool) -> None:
        self.callee.leave(for_good=for_good)
        self.context.onward.close()
        for router in self._routers.values():
            router.backlogs.pop(self.callee, None)


def own_caller(gateway: GatewayState, shard: Shard, namespace: str) -> Caller:
    """A way in for the gateway's own calls. It needs no token, and may only call."""
    return caller_for(gateway, shard, Principal("gateway", namespace, "call", ""))[0]


def caller_for(gateway: GatewayState, shard: Shard, principal: Principal) -> tuple[Caller, CallIngress]:
    caller = Caller()
    ingress = CallIngress(OperationContext.of(gateway, principal, principal.namespace, shard))
    join(caller, ingress.callee)
    return caller, ingress
