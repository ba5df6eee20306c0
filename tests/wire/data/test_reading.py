from types import SimpleNamespace

import pytest

from aiokt.wire.data import reading
from aiokt.wire.data.reading import ChunkReader, ChunkSource
from support.sharers import digest


@pytest.mark.anyio
async def test_dead_pods_are_waited_for_once_and_not_for_each_batch(monkeypatch):
    waits = []
    monkeypatch.setattr(reading, "time", SimpleNamespace(monotonic=lambda: sum(waits)))

    async def dead(digests):
        waits.append(10.0)
        raise TimeoutError

    async def alive(digests):
        return [b"chunk"]

    reader = ChunkReader([*(ChunkSource(str(n), dead) for n in range(9)), ChunkSource("store", alive)], None)
    for _ in range(5):
        assert await reader.read({digest(b"chunk"): 5}) == {digest(b"chunk"): b"chunk"}
    assert len(waits) == 9
