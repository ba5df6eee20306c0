"""Where a gateway keeps blobs: in a directory of its own, or in a bucket that several share.

`bucket.check_bucket` tells whether a bucket can be used, and `moving.move_blobs` fills it from a directory.
"""

from aiokt_gateway.settings import GatewaySettings
from aiokt_gateway.store.objects.base import Objects
from aiokt_gateway.store.objects.embedded import EmbeddedObjects


def open_objects(settings: GatewaySettings) -> Objects:
    if settings.shared is None:
        return EmbeddedObjects(settings)
    from aiokt_gateway.store.objects.shared import SharedObjects  # obstore is an extra

    return SharedObjects(settings.shared.bucket_url, settings.data / "blob-cache")
