"""A shared database as each of its formats left it must open whole. `samples/postgres/N.sql` is format N."""

import contextlib
from pathlib import Path

import asyncpg
import pytest

from aiokt_gateway.service_key import ServiceKey
from aiokt_gateway.settings import GatewaySettings
from aiokt_gateway.store.jobs import JobSettings
from aiokt_gateway.store.log_runs import LogKey
from aiokt_gateway.store.postgres_schema import MIGRATIONS
from aiokt_gateway.store.stores import open_jobs
from support.stored_logs import kept, log_store, run_of

pytestmark = [pytest.mark.anyio, pytest.mark.shared]

SAMPLES = Path(__file__).with_name("samples") / "postgres"
KEY = ServiceKey("default", "greeter")
LOG = LogKey(*KEY, "output")


@pytest.mark.parametrize("version", range(1, len(MIGRATIONS) + 1))
async def test_its_jobs_and_logs_go_on(shared_state, tmp_path, version):
    connection = await asyncpg.connect(shared_state.database_url)
    await connection.execute((SAMPLES / f"{version}.sql").read_text(encoding="utf-8"))
    await connection.close()
    settings = GatewaySettings(tmp_path, shared_state)
    async with contextlib.aclosing(open_jobs(settings, lambda: 2000.0)) as store:
        done = await store.get("default", "done")
        assert (done.state, done.settings.retries, await store.outcome(done)) == ("succeeded", 2, b"result")
        (running,) = await store.running()
        assert (running.key, running.holders) == ("attempt", {"greeter-1": "life"})
        await store.add_output(running, "attempt/greeter-1", 2, ["more"])
        assert (await store.output(running, 0))[0] == ["Grüß dich", "more"]
        assert await store.end(running, "failed", b"")
        await store.add(KEY, "new", "greet", JobSettings(), b"")
        queued, unfinished, _ = await store.upcoming(KEY, 10, {})
        assert ([job.id for job in queued], unfinished) == (["queued \0\1", "new"], 2)
        assert await store.start(queued[0], "next", {}) == b"arguments"
    async with log_store(settings, clock=lambda: 2000.0) as logs:
        for number in 2, 3:
            logs.append(LOG, 1.0, run_of("a", number, number))
        await logs.write()
        assert await kept(logs, LOG) == ["a1", "a2", "a3"]
