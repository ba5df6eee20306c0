"""Work that is stored for a pool: who may ask for it, and keeping its code for as long as it lasts."""

from aiokt.wire.protocol.frames import Options
from aiokt.wire.schema.pools import SnapshotName
from aiokt_gateway.routes.auth import pool_refusal
from aiokt_gateway.routes.operations.context import OperationContext


def admit_code(context: OperationContext, name: str, options: Options) -> tuple[str, ...]:
    """Gives the ids of the objects that the work needs for its code. Any service may yet become a pool."""
    if context.principal.scope != "deploy":
        service = context.gateway.controller.running(context.key(name))
        if "code" in options or (service is not None and service.spec.code.target.kind == "pool"):
            raise pool_refusal()
    return (SnapshotName.parse(options["code"]).id,) if "code" in options else ()
