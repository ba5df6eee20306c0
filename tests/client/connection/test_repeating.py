"""Operations whose gateway is killed or stopped under them."""

import asyncio
import contextlib
import json
import os
import signal
import time
from pathlib import Path

import pytest

import aiokt as kt
from aiokt._client.connection.local import gateway_status, stop_gateway
from aiokt.wire.calls import operations
from aiokt.wire.host.home import LocalHome
from aiokt.wire.storage.blobs import BATCH_BYTES
from support.ledger import Book, Ledger, ready, status_when

pytestmark = pytest.mark.anyio

either_end = pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM], ids=["killed", "stopped"])


@pytest.fixture
async def client():
    async with kt.testing.gateway() as client:
        yield client


@pytest.fixture
def pipe(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    return tmp_path / "pipe"


def gateway():
    return LocalHome(kt.config.home).gateway().process


async def end_gateway(ending=signal.SIGKILL):
    process = gateway()
    process.signal(ending)
    await process.exited()


async def until(condition):
    while not condition():  # noqa: ASYNC110
        await asyncio.sleep(0.01)


async def lost_with_the_gateway(client, *operations):
    """The outcomes of operations that a gateway was sent, and never read."""
    session = await client._session()
    gateway().signal(signal.SIGSTOP)
    count = len(session.caller.calls) + len(operations)
    outcomes = asyncio.gather(*operations, return_exceptions=True)
    await until(lambda: len(session.caller.calls) == count)
    await end_gateway()
    return await outcomes


async def texts(lines, count):
    return [(await anext(lines)).text for _ in range(count)]


def stored(pattern):
    paths = LocalHome(kt.config.home).services.glob(f"default/{pattern}")
    return next((json.loads(path.read_bytes())["record"] for path in paths), None)


def recite(first, last, pipe=None):
    if pipe:
        print("waiting")
        Path(pipe).read_text()
    for number in range(first, last):
        print(number)
    if pipe:
        Path(pipe + ".done").touch()


class Waiting(Ledger):
    def __init__(self, version, gate):
        super().__init__(version)
        while not Path(gate).exists():
            time.sleep(0.02)
        if Path(gate).read_text() == "fail":
            raise LookupError("told to fail")


@pytest.fixture
def gate(tmp_path):
    return tmp_path / "gate"


def open_gate(gate, word=""):
    gate.with_suffix(".draft").write_text(word)
    gate.with_suffix(".draft").rename(gate)


@either_end
async def test_a_log_tail_has_every_line_once_and_in_order(client, pipe, ending):
    remote = (await kt.fn(recite).to_async(kt.Compute())).options(stream_logs=False)
    await remote(0, 50)
    async with contextlib.aclosing(client.logs("recite", follow=True, tail=10)) as lines:
        assert await texts(lines, 10) == [str(number) for number in range(40, 50)]
        call = asyncio.create_task(remote(50, 1000, str(pipe)))
        assert await texts(lines, 1) == ["waiting"]
        process = gateway()
        process.signal(signal.SIGSTOP)
        await asyncio.to_thread(pipe.write_text, "")
        await until(pipe.with_suffix(".done").exists)
        process.signal(ending)
        process.signal(signal.SIGCONT)
        await process.exited()
        await call
        await remote(1000, 1010)
        assert await texts(lines, 960) == [str(number) for number in range(50, 1010)]
        await end_gateway(ending)
        rest = asyncio.create_task(texts(lines, 1))
        await remote(1010, 1011)
        assert await rest == ["1010"]
        assert [line.text async for line in client.logs("recite", tail=2)] == ["1009", "1010"]
        await remote.teardown()
        assert [line async for line in lines] == []


@either_end
async def test_a_watch_goes_on_and_never_sees_a_healthy_service_as_unavailable(client, ending):
    await kt.cls(Book).to_async(kt.Compute())
    async with contextlib.aclosing(client.watch("book")) as statuses:
        assert (await anext(statuses)).state == "ready"
        await end_gateway(ending)
        assert (await anext(statuses)).state == "ready"
        await client.scale("book", replicas=0)
        assert await anext(status async for status in statuses if status.state == "idle")


async def test_what_is_safe_is_asked_again_and_the_rest_is_lost(client):
    book = await kt.cls(Book).to_async(kt.Compute())
    await kt.cls(Book, name="spare").to_async(kt.Compute())
    job = await book.take.spawn()
    (replica,) = (await client.status("book")).replicas
    found, status, result, scaled, removed, ran, token = await lost_with_the_gateway(
        client,
        kt.Cls.from_name_async("book"),
        client.status("book"),
        job.result(),
        client.scale("book", replicas=2),
        client.teardown("spare"),
        client._operate("exec", {"name": "book", "replica": replica.name, "command": "true"}),
        client._operate("tokens.create", {"name": "once"}),
    )
    assert (await found.take(), status.name, result, scaled, removed) == ([], "book", [], None, None)
    assert [type(ran), type(token)] == [kt.CallLost] * 2
    assert [(status.name, len(ready(status))) for status in await client.services()] == [("book", 2)]


async def test_a_teardown_whose_answer_was_lost_has_succeeded(client, monkeypatch):
    await kt.cls(Book).to_async(kt.Compute())
    operate = operations.operate

    async def lose_the_answer(caller, name, arguments):
        monkeypatch.setattr(operations, "operate", operate)
        await operate(caller, name, arguments)
        gateway().kill()
        return await operate(caller, "services", {})

    monkeypatch.setattr(operations, "operate", lose_the_answer)
    await client._remove("book")
    with pytest.raises(kt.ServiceNotFound):
        await client._remove("book")


async def test_an_upload_that_is_caught_half_sent_is_completed(client, monkeypatch):
    operate, writes = operations.operate, []

    async def kill_at_the_third_piece(caller, name, arguments):
        if name == "blobs.write":
            writes.append(arguments["upload"])
            if len(writes) == 3:
                gateway().kill()
        return await operate(caller, name, arguments)

    monkeypatch.setattr(operations, "operate", kill_at_the_third_piece)
    version = os.urandom(4 * BATCH_BYTES)
    ledger = await kt.cls(Ledger).to_async(kt.Compute(), init_args={"version": version})
    assert (await ledger.who())[2] == version and len(set(writes)) == 2


@either_end
async def test_a_deploy_and_a_rollback_each_make_one_revision(client, gate, ending):
    def deploy(version):
        return kt.cls(Waiting, name="waiting").to_async(
            kt.Compute(), init_args={"version": version, "gate": str(gate)}
        )

    open_gate(gate)
    remote = await deploy(1)
    for change, version in ((deploy(2), 2), (client.rollback("waiting"), 1)):
        gate.unlink()
        changing = asyncio.ensure_future(change)
        await status_when("waiting", lambda status: status.state == "updating", client)
        await until(lambda: stored("waiting").get("candidate"))
        await end_gateway(ending)
        open_gate(gate)
        await changing
        assert (await remote.who())[2] == version
    revisions = (await client.status("waiting")).revisions
    assert [revision.state for revision in revisions] == ["retired", "retired", "serving"]


async def test_a_deploy_that_fails_under_the_next_gateway_raises_its_own_error(client, gate):
    deploying = asyncio.create_task(
        kt.cls(Waiting).to_async(kt.Compute(), init_args={"version": 1, "gate": str(gate)})
    )
    await until(lambda: stored("waiting"))
    await end_gateway()
    open_gate(gate, "fail")
    with pytest.raises(Exception, match="told to fail"):
        await deploying
    assert await client.services() == []


async def test_a_deploy_that_had_ended_is_not_made_again(client):
    await kt.cls(Ledger).to_async(kt.Compute(), init_args={"version": 1})
    await kt.cls(Ledger).to_async(kt.Compute(), init_args={"version": 2})

    async def roll_back():
        request = operations.follow(
            (await client._session()).caller, "rollback", {"name": "ledger", "id": "a"}
        )
        return [report async for report in request][-1]["done"]["revision"]

    assert [await roll_back(), await roll_back()] == [3, 3]
    session = await client._session()
    await end_gateway()
    await asyncio.wait([session.task])
    assert await roll_back() == 3
    assert len((await client.status("ledger")).revisions) == 3


async def test_an_ephemeral_deploy_stays_bound_to_its_client(client, gate):
    async with kt.AsyncClient() as owner:
        init_args = {"version": 1, "gate": str(gate)}
        entering = asyncio.create_task(
            kt.cls(Waiting).ephemeral(kt.Compute(), init_args, client=owner).__aenter__()
        )
        await until(lambda: stored("waiting-*"))
        await end_gateway()
        open_gate(gate)
        remote = await entering
        assert (await client.status(remote.service_name)).revision == 1
    await until(lambda: not list(LocalHome(kt.config.home).services.glob("*/*")))


async def test_a_gateway_that_was_stopped_on_purpose_is_not_started_again(client):
    async with kt.cls(Book).ephemeral(kt.Compute()):
        lines = client.logs(None, follow=True)
        await anext(lines)
        await asyncio.to_thread(stop_gateway, kt.config.home)
        with pytest.raises(kt.CallLost, match="stopped"):
            async for _ in lines:
                pass
    assert gateway_status(kt.config.home) is None


async def test_a_reader_that_comes_back_to_no_gateway_is_told_that_its_stream_was_lost(client):
    await kt.cls(Book).to_async(kt.Compute())
    address = (await client._session()).address
    async with kt.AsyncClient(url=address.url, token=address.token) as afar:
        statuses, session = afar.watch("book"), await afar._session()
        await anext(statuses)
        await end_gateway()
        async with kt.AsyncClient() as starter:
            await starter.services()
        await until(lambda: not session.caller.calls)
        await end_gateway()
        await asyncio.wait([session.task])
        with pytest.raises(kt.CallLost, match="cannot reach"):
            await anext(statuses)


async def test_repeating_ends_with_the_resume_window(client, monkeypatch):
    monkeypatch.setenv("AIOKT_RESUME_WINDOW", "0.5")
    book = await kt.cls(Book).to_async(kt.Compute())
    await client.scale("book", replicas=0)
    job, address = await book.take.spawn(), (await client._session()).address
    await client.aclose()
    async with kt.AsyncClient(url=address.url, token=address.token) as afar:  # which starts no gateway
        waits = (await afar.job(job.id)).result(), anext(afar.logs("book", follow=True)), afar.services()
        assert [type(error) for error in await lost_with_the_gateway(afar, *waits)] == [kt.CallLost] * 3
