"""Lines in and out of a log store, with no gateway."""

import contextlib

from aiokt.wire.codecs import plain
from aiokt_gateway.clock import SteadyClock
from aiokt_gateway.control.log_readers import History
from aiokt_gateway.store.log_runs import LineRun, LogKey, LogQuery
from aiokt_gateway.store.stores import open_logs

KEY = LogKey("default", "model", "output")


@contextlib.asynccontextmanager
async def log_store(settings, clock=None):
    store = open_logs(settings, SteadyClock(clock, clock)) if clock else open_logs(settings)
    try:
        yield store
    finally:
        await store.aclose()


def run_of(source, first, last, *, padding=0, at=1.0, request_id=None):
    """Its lines are "a1", "a2" and so on, from the replica "pod-a"."""
    entries = [[at, None, request_id, f"{source}{n}{' ' * padding}"] for n in range(first, last + 1)]
    return LineRun(f"pod-{source}", source, first, last, plain.pack(entries))


async def texts(batches):
    return [line["text"].rstrip() async for batch in batches for line in batch]


async def history_of(store, key=KEY, created=None, **filters):
    return History(store, await store.snapshot(LogQuery(key, created, **filters)))


async def kept(store, key=KEY, created=None, **filters):
    return await texts((await history_of(store, key, created, **filters)).batches())
