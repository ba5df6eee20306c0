"""Measuring in a new process, with a new local gateway: embedded, or on PostgreSQL and a bucket."""

import asyncio
import contextlib
import multiprocessing
import os
import secrets
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import psutil

import aiokt as kt
from aiokt._client.connection.local import gateway_status
from aiokt.wire.host.home import LocalHome
from benchmarks.loads import expect

Figures = dict[str, Any]
Variables = dict[str, str]
_REPOSITORY = Path(__file__).parent.parent
_PROCESSES = multiprocessing.get_context("spawn")


def state_in(file: Path | None) -> Variables | None:
    lines = file.read_text().splitlines() if file else []
    return dict(line.split("=", 1) for line in lines if "=" in line) or None


@contextlib.contextmanager
def fresh_state(state: Variables) -> Iterator[Variables]:
    """The same variables, for a new database and a new prefix in the bucket."""
    import asyncpg

    async def execute(sql: str) -> None:
        server = await asyncpg.connect(state["AIOKT_DATABASE_URL"])
        await server.execute(sql)
        await server.close()

    name = f"bench_{secrets.token_hex(5)}"
    database = urlsplit(state["AIOKT_DATABASE_URL"])._replace(path=f"/{name}").geturl()
    asyncio.run(execute(f"CREATE DATABASE {name}"))
    try:
        yield state | {
            "AIOKT_DATABASE_URL": database,
            "AIOKT_BUCKET_URL": f"{state['AIOKT_BUCKET_URL']}/{name}",
        }
    finally:
        asyncio.run(execute(f"DROP DATABASE {name} WITH (FORCE)"))


def gateway_process() -> psutil.Process:
    status = gateway_status(kt.config.home)
    assert status is not None
    return psutil.Process(status["pid"])


def _start_on_postgres(state: Variables) -> None:
    ours, theirs = os.pipe()
    command = [sys.executable, "-m", "benchmarks.shared_gateway", "--detach", f"--ready-fd={theirs}"]
    with (
        open(ours, "rb") as ready,
        open(theirs, "wb") as lent,
        (kt.config.home / "shared.log").open("a") as log,
    ):
        subprocess.run(
            command, env=os.environ | state, cwd=_REPOSITORY, stderr=log, pass_fds=[theirs], check=True
        )
        lent.close()
        expect(ready.readline(), b"ready\n")


def kill_gateway(state: Variables | None) -> None:
    """A client starts the next one, unless that is to be on PostgreSQL."""
    with (home := LocalHome(kt.config.home)).lock("start"):
        gateway = home.gateway()
        assert gateway is not None
        gateway.process.kill()
        gateway.process.wait(60)
        if state is not None:
            _start_on_postgres(state)


def _with_gateway(measure: Callable[..., Any], count: int, state: Variables | None) -> Figures:
    with fresh_state(state) if state else contextlib.nullcontext() as own, kt.testing.gateway():
        if own is not None:
            _start_on_postgres(own)
        return dict(asyncio.run(measure(count, own)))


def measured_alone(measure: Callable[..., Any], count: int, state: Variables | None) -> Figures:
    with ProcessPoolExecutor(1, mp_context=_PROCESSES) as pool:
        return pool.submit(_with_gateway, measure, count, state).result()
