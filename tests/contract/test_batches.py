"""A batch, on either backend. The rest of what batches do is tested on a local gateway."""

import uuid

import pytest

import aiokt as kt
from support.callers import small
from support.items import Items

pytestmark = pytest.mark.anyio


async def test_any_client_reads_what_a_batch_gave(client):
    name, values = uuid.uuid4().hex, [*range(3000), bytes(range(256)) * 12_000]
    async with kt.cls(Items).ephemeral(small()) as items:
        await items.echo.spawn_map(values, name=name)
        progress = await (await client.batch(name)).wait()
    assert (progress.state, progress.total, progress.succeeded) == ("succeeded", 3001, 3001)
    [batch] = [each for each in await client.batches() if each.name == name]
    assert [value async for value in batch.results()] == values
    await batch.delete()
    with pytest.raises(kt.JobNotFound, match="kt batches list"):
        await client.batch(name)
