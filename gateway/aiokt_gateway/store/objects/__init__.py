"""Where a gateway keeps blobs."""

from aiokt_gateway.settings import GatewaySettings
from aiokt_gateway.store.objects.base import Objects
from aiokt_gateway.store.objects.embedded import EmbeddedObjects


def open_objects(settings: GatewaySettings) -> Objects:
    return EmbeddedObjects(settings)
