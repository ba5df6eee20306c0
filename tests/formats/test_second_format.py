"""Batches, schedules, keys and refs as format 2 stored them, in SQLite and in PostgreSQL, must open whole."""

import contextlib
import shutil
from pathlib import Path

import asyncpg
import pytest

from aiokt.wire.codecs import decode
from aiokt.wire.storage.blobs import BlobStore
from aiokt.wire.storage.listing import Listing
from aiokt_gateway.data.keys import KeyStore
from aiokt_gateway.data.store import DataStore
from aiokt_gateway.service_key import ServiceKey
from aiokt_gateway.settings import GatewaySettings
from aiokt_gateway.store.objects.embedded import EmbeddedObjects
from aiokt_gateway.store.stores import batches_beside, open_jobs

pytestmark = pytest.mark.anyio

SAMPLES = Path(__file__).with_name("samples")
KEY = ServiceKey("default", "greeter")


@pytest.fixture(params=["embedded", pytest.param("shared", marks=pytest.mark.shared)])
def settings(request, tmp_path):
    shutil.copytree(SAMPLES / "2", tmp_path / "data")
    shared = request.getfixturevalue("shared_state") if request.param == "shared" else None
    return GatewaySettings(tmp_path / "data", shared)


async def test_all_of_it_is_there(settings):
    if settings.shared is not None:
        connection = await asyncpg.connect(settings.shared.database_url)
        await connection.execute((SAMPLES / "postgres/2.sql").read_text(encoding="utf-8"))
        await connection.close()
    data = DataStore(settings, objects := EmbeddedObjects(settings))
    chunks = BlobStore(objects.data("default").directory)

    async def contents(id):
        items = Listing.parse((await data.open("default", id)).listing).items
        return {each.path: b"".join(chunks.checked_chunks(c[0] for c in each.chunks())) for each in items}

    async with contextlib.aclosing(open_jobs(settings)) as jobs, contextlib.aclosing(data.registry):
        batches = batches_beside(jobs, settings)
        batch = await batches.named("default", "greetings")
        _, page = await batches.page(KEY, batch.id, 0, ordered=True)
        results = [decode(value, "msgpack") for _, _, value in sorted(page.outcomes)]
        assert results == ["Grüß dich, Ada", "Grüß dich, Grace"]

        (schedule,) = await jobs.schedules.of_service(KEY)
        assert (schedule.spec.cron, schedule.spec.timezone) == ("0 3 * * *", "Europe/Paris")
        assert decode((await contents(*schedule.spec.refs))["0"], "msgpack") == "Ada"

        (part,) = await KeyStore(data).resolve("default", "models", data.registry.lease("client", "reader"))
        assert (part.key, await contents(part.id)) == ("models/v1", {"empty": b"", "größe.txt": b"one\n"})

        if settings.shared is None:
            delayed = await jobs.get("default", "delayed")
            assert (delayed.state, delayed.settings.priority, delayed.settings.backoff) == (
                "queued",
                3,
                [1, 9],
            )
