"""Which gateway looks after which shard. Safety never rests on this: an earlier owner is fenced by epoch."""

import os
import secrets
import ssl

from aiokt.wire.version import VERSION
from aiokt_gateway.backends.kubernetes.gateway_address import GatewayAddress
from aiokt_gateway.ownership.base import Ownership, ShardHost
from aiokt_gateway.ownership.sole import SoleOwnership
from aiokt_gateway.settings import GatewaySettings
from aiokt_gateway.store.leases import Member
from aiokt_gateway.tasks import Tasks


def ownership_for(settings: GatewaySettings, host: ShardHost, tasks: Tasks) -> Ownership:
    if settings.shared is None:
        return SoleOwnership(settings.data, host)
    from aiokt_gateway.ownership.shared import SharedOwnership

    me = Member(secrets.token_hex(8), settings.name, settings.address, VERSION)
    return SharedOwnership(settings.shared.database_url, me, _tls(settings), host, tasks)


def _tls(settings: GatewaySettings) -> tuple[ssl.SSLContext, str] | None:
    """Gateways check each other's certificate as pods do."""
    common = GatewayAddress.of(settings, os.environ.get("POD_NAMESPACE", ""))
    if common.trust is None:
        return None
    context = ssl.create_default_context(cadata=common.trust.decode())
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # it may be the certificate itself
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context, common.address.rpartition(":")[0]
