"""The ways in for HTTP requests.

A token with limits has its own. So it is checked and takes turns as a client does, and what it has open can
end with it.
"""

from aiokt.wire.errors import AuthError
from aiokt.wire.protocol.endpoints import Caller
from aiokt_gateway.control.shard import Shard
from aiokt_gateway.routes.auth import Principal
from aiokt_gateway.routes.ingress import CallIngress, caller_for, own_caller
from aiokt_gateway.routes.state import GatewayState


class HttpCallers:
    def __init__(self, gateway: GatewayState) -> None:
        self._gateway = gateway
        self._limited: dict[tuple[int, Principal], tuple[Caller, CallIngress]] = {}  # with a shard's number
        gateway.on_tokens_changed.append(self._expel_revoked)

    def get(self, shard: Shard, namespace: str, principal: Principal | None) -> Caller:
        if principal is None or (principal.api_key is None and principal.expires is None):
            if namespace not in shard.http_callers:
                shard.http_callers[namespace] = own_caller(self._gateway, shard, namespace)
            return shard.http_callers[namespace]
        found = self._limited.get(place := (shard.number, principal))
        if found is None or found[1].shard is not shard:
            found = self._limited[place] = caller_for(self._gateway, shard, principal)
        return found[0]

    def _expel_revoked(self) -> None:
        """A stream or a WebSocket may have no end of its own."""
        for (number, principal), (caller, ingress) in list(self._limited.items()):
            if not self._gateway.auth.still_has(principal, principal.namespace):
                del self._limited[number, principal]
                caller.close(error := AuthError("the token has expired, or was revoked"))
                ingress.callee.close(error)
                ingress.close(for_good=True)
