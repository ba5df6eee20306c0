"""What a gateway takes from pods, which it does not trust. The cluster's tests use real ones."""

import asyncio
import contextlib
from dataclasses import replace

import pytest

from aiokt.wire.errors import Error, ProtocolError
from aiokt.wire.schema.spec import Code, ServiceSpec, Target
from aiokt.wire.schema.status import Interface
from aiokt.wire.storage.blobs import BlobStore, digest_of
from aiokt.wire.storage.manifest import Entry, pack_manifest
from aiokt_gateway.control.lost_files import LostFiles
from aiokt_gateway.control.records import Record
from aiokt_gateway.control.state import ServiceState
from aiokt_gateway.routing.origin import Origins
from aiokt_gateway.service_key import ServiceKey
from aiokt_gateway.settings import GatewaySettings
from aiokt_gateway.store.objects.embedded import EmbeddedBlobs
from aiokt_gateway.store.stores import open_logs
from aiokt_pod.code.blob_cache import BlobCache

pytestmark = pytest.mark.anyio

SOURCE = b"def f(): ..."
MANIFEST = pack_manifest([Entry("m.py", digest_of(SOURCE), len(SOURCE))])
SPEC = ServiceSpec(Code(Target("fn", "f", "m"), manifest=digest_of(MANIFEST)))


class Holder:
    """A replica, whose answers pass through `alter`."""

    connected, name, asked = True, "pod", 0

    def __init__(self, directory, alter=lambda pieces: pieces):
        self.connection = self.caller = self
        self._cache, self._alter = BlobCache(BlobStore(directory, durable=False)), alter
        self._cache.store.write("test", [[digest_of(data), 0, data, True] for data in (SOURCE, MANIFEST)])

    async def operate(self, name, arguments):
        self.asked += 1
        return self._alter(await self._cache.read(**arguments))

    def forget_failures(self, *, but):
        pass


def forged(pieces):
    return [[digest, offset, bytes(len(data)), last] for digest, offset, data, last in pieces]


def of_the_first_release(pieces):
    raise ProtocolError("a pod has no operation 'blobs.read'")


@pytest.fixture
async def service(tmp_path):
    record = Record.new(ephemeral=False).with_candidate("f", SPEC, None).promoted(Interface(), 1)
    origins = Origins(1, asyncio.get_running_loop().call_later)
    async with contextlib.aclosing(open_logs(GatewaySettings(tmp_path))) as logs:
        yield ServiceState(ServiceKey("default", "f"), record, origins, logs)


async def test_files_come_only_from_a_pod_that_has_the_right_ones(service, tmp_path):
    store = BlobStore(tmp_path / "gateway", durable=False)
    files = LostFiles(service, EmbeddedBlobs(store), suspect=True)
    useless = [Holder(tmp_path / "pod", alter) for alter in (forged, of_the_first_release, lambda _: [])]
    service.replicas = dict(enumerate(useless))
    for _ in range(3):
        await files.mend()
    assert [pod.asked for pod in useless] == [1, 1, 1]
    assert await EmbeddedBlobs(store).lacking(SPEC) == {digest_of(MANIFEST): None}
    assert "lost files of revision 1" in service.cause and not files.was_mended_by_pods

    service.replicas["honest"] = Holder(tmp_path / "pod")
    await files.mend()
    assert store.path(digest_of(SOURCE)).read_bytes() == SOURCE
    assert (service.lost_files, files.was_mended_by_pods) == (0, True)


async def test_a_failed_load_is_put_down_to_lost_files_only_if_there_are_any(service, tmp_path):
    async def load():
        raise FileNotFoundError("some file")

    files = LostFiles(service, EmbeddedBlobs(BlobStore(tmp_path)), suspect=False)
    with pytest.raises(Error, match=r"lost files of revision 1.*kt restore"):
        await files.explaining(service.serving, load)
    with pytest.raises(FileNotFoundError):
        await files.explaining(replace(service.serving, uid="another"), load)
