"""A service whose files are in a bucket that goes away, or is emptied."""

import shutil

import pytest

from aiokt.wire.errors import TransientError
from aiokt.wire.host.home import LocalHome
from aiokt.wire.schema.spec import Code, ServiceSpec, Target
from aiokt.wire.storage.blobs import digest_of
from aiokt.wire.storage.manifest import Entry, pack_manifest
from aiokt_gateway.routes.auth import Principal
from aiokt_gateway.routes.operations.context import OperationContext
from aiokt_gateway.routes.operations.files import check_blobs
from aiokt_gateway.routes.operations.services import describe
from aiokt_gateway.store.objects.bucket import Bucket
from support.buckets import by_digest, upload
from support.gateway_here import gateway_here

pytestmark = [pytest.mark.anyio, pytest.mark.shared]

SOURCE = b"def f(): ..."
MANIFEST = pack_manifest([Entry("m.py", digest_of(SOURCE), len(SOURCE))])
SPEC = ServiceSpec(Code(Target("fn", "f", module="m", qualname="f"), manifest=digest_of(MANIFEST)))


async def test_a_bucket_that_is_away_is_waited_for_and_one_that_is_empty_is_filled(
    bucket_proxy, shared_state, tmp_path
):
    async with gateway_here(LocalHome(tmp_path), shared_state) as gateway:
        context = OperationContext.of(gateway.state, Principal("test", "default", "deploy", ""), "default")
        shard = gateway.controller.shard_number(context.key("f"))
        await gateway.ownership.reach(shard, pytest.fail)  # there is no other gateway to connect to
        await upload(context.blobs, contents := by_digest(SOURCE, MANIFEST))
        service, pending, _ = await gateway.controller.deploy(context.key("f"), SPEC, None)
        await pending.done.wait()
        assert pending.error is None

        shutil.rmtree(gateway.settings.data / "blob-cache")
        bucket_proxy.refuse()
        service.scale(2, "the test asked")
        await service.until(lambda: any(replica.failures for replica in service.replicas.values()))
        assert f"the bucket {shared_state.bucket_url} cannot be used" in str(await describe(context, "f"))
        assert (len(service.router.destinations), service.lost_files) == (1, 0)
        for refused in check_blobs(context), gateway.controller.deploy(context.key("f"), SPEC, None):
            with pytest.raises(TransientError, match="the bucket"):
                await refused
        await bucket_proxy.listen()
        await service.until(lambda: len(service.router.destinations) == 2)

        bucket = Bucket(shared_state.bucket_url)
        for listed in await bucket.list("blobs"):
            await bucket.delete(listed.path)
        assert await check_blobs(context) == {"lost": [], "mended": ["f"]}
        assert await context.blobs.absent(contents) == []
