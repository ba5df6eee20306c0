"""Past each limit, at its real size: a refusal that names it, from a process that stays small."""

import asyncio
import contextlib
import mmap
import os
import socket
import sqlite3
import struct
from urllib.parse import urlsplit

import httpx
import numpy
import pytest

import aiokt as kt
from aiokt._code.packages import package_path
from aiokt.wire import codecs
from aiokt.wire.calls.operations import PEER, operate
from aiokt.wire.calls.request import Failed
from aiokt.wire.codecs import dataclass_codec, plain
from aiokt.wire.codecs.failures import unpack_failure
from aiokt.wire.protocol.frames import ITEM
from aiokt.wire.schema.spec import Code, ServiceSpec, Target
from aiokt.wire.storage.blobs import digest_of, push
from aiokt.wire.transport.dial import dial
from support.faults.memory import MIB, growing_at_most
from support.faults.site import connected, start

pytestmark = pytest.mark.anyio

GIB = 1024**3
SLACK = 24  # MiB
ECHO = "/default/kit/Kit/echo"
both_servers = pytest.mark.parametrize("which", ["gateway", "pod"])


@pytest.fixture(autouse=True)
async def the_same_worker_serves_on(site):
    worker = await site.kit.pid()
    yield
    assert await site.kit.pid() == worker


async def refusal_of(request):
    with pytest.raises(Failed) as caught:
        await request.answer
    return unpack_failure(caught.value.failure)


def reply_to_endless(url, head, piece):
    """Blocks. Sends until the server answers or hangs up, and 512 MiB at most."""
    with socket.create_connection(("127.0.0.1", urlsplit(url).port), timeout=60) as connection:
        connection.sendall(head)
        with contextlib.suppress(ConnectionError):
            for _ in range(512 * MIB // len(piece)):
                connection.sendall(piece)
        return connection.recv(MIB)


@pytest.mark.parametrize(("size", "count"), [(GIB, 17), (MIB // 4, 16_385)])
async def test_a_value_too_large_is_neither_copied_nor_sent(site, size, count):
    value = [numpy.frombuffer(mmap.mmap(-1, size), "u1")] * count
    with (
        growing_at_most(SLACK, os.getpid(), site.gateway),
        pytest.raises(kt.LimitExceeded, match="16 GiB, in at most 16384 large buffers"),
    ):
        await site.kit.echo(value)


@pytest.mark.parametrize(
    ("path", "kind", "body"),
    [
        (ECHO, "json", b"[" * MIB),
        (ECHO, "msgpack", b"\x91" * MIB),
        ("/_/api/default/status", "json", b"[" * MIB),
        ("/_/api/default/status", "json", b'{"name":' + b"[" * 900 + b"]" * 900 + b"}"),
    ],
    ids=["json", "msgpack", "operation", "argument"],
)
async def test_a_body_nested_too_deeply(site, path, kind, body):
    headers = {"X-Aiokt-Token": site.token, "Content-Type": f"application/{kind}"}
    async with httpx.AsyncClient(base_url=site.url, headers=headers, trust_env=False) as http:
        with growing_at_most(SLACK, site.gateway, await site.kit.pid()):
            reply = await http.post(path, content=body)
    assert reply.status_code == 400 and len(reply.text) < 5000, reply.text[:500]


@both_servers
async def test_a_greeting_too_large_is_refused_from_its_header(site, which):
    link, _ = await dial(site.server(which)[1])
    link.transport.write(struct.pack("!BBQI", 0x82, 0xFF, 64 * 1024 + 1, 0))
    await link.wait_closed()
    assert "at most 65536 bytes" in str(link.fault)


async def test_a_message_too_large_is_refused_from_its_header(site):
    async with site.session() as (_, link):
        link.transport.write(struct.pack("!BBQI", 0x82, 0xFF, 4 * MIB + 1, 0))
        await link.wait_closed()
    assert "at most 4194304 bytes" in str(link.fault)


@pytest.mark.parametrize(
    ("method", "options", "limit"),
    [("m" * 8192, {}, "8192 characters"), ("echo", {f"o{n}": n for n in range(33)}, "32 options")],
    ids=["name", "options"],
)
async def test_a_call_with_too_much_text_fails_alone(site, method, options, limit):
    body = codecs.encode_call((1,), {}, "msgpack")
    async with site.session() as (caller, _):
        bad, good = start(caller, "kit", method, body, **options), start(caller, "kit", "echo", body)
        error = await refusal_of(bad)
        assert type(error) is kt.ProtocolError and limit in str(error)
        assert codecs.decode(await good.answer, "msgpack") == 1


async def test_an_operation_with_large_arguments_is_refused_before_they_arrive(site):
    async with site.session() as (caller, _):
        with growing_at_most(SLACK, site.gateway):
            error = await refusal_of(start(caller, PEER, "jobs.spawn", [memoryview(mmap.mmap(-1, 64 * MIB))]))
    assert type(error) is kt.LimitExceeded and "32 MiB" in str(error)


async def test_an_operation_that_is_sent_more_than_its_arguments_is_ended(site):
    async with site.session() as (caller, _):
        watch = start(caller, PEER, "watch", [memoryview(plain.pack({"name": "kit"}))])
        await watch.answer
        for _ in range(600):
            caller.send([ITEM, next(iter(caller.calls)), bytes(64 * 1024)])
        with pytest.raises(Failed) as caught:
            async for _ in watch:
                pass
    assert type(unpack_failure(caught.value.failure)) is kt.LimitExceeded


async def test_many_large_operations_at_once_arrive_a_few_at_a_time(site):
    body = [memoryview(plain.pack({"name": "kit", "unknown": bytes(3 * MIB)}))]
    async with site.session() as (caller, _):
        with growing_at_most(64, site.gateway):
            errors = await asyncio.gather(
                *(refusal_of(start(caller, PEER, "status", body)) for _ in range(100))
            )
    assert all("bad arguments" in str(error) for error in errors)


async def test_too_many_operations(site):
    async with site.session() as (caller, _):
        with growing_at_most(64, site.gateway):
            for _ in range(4096):
                start(caller, PEER, "logs", plain.pack({"name": "kit", "follow": True, "tail": 0}))
            with pytest.raises(kt.LimitExceeded, match="at most 4096 operations"):
                await operate(caller, "services", {})
            assert await site.client.services()


@both_servers
async def test_a_head_that_never_ends(site, which):
    pid, url = site.server(which)
    with growing_at_most(SLACK, pid):
        reply = await asyncio.to_thread(reply_to_endless, url, b"GET /health HTTP/1.1\r\nLong: ", b"x" * 4096)
    assert reply.startswith(b"HTTP/1.1 431")


@pytest.mark.parametrize(("path", "mib"), [(ECHO, 128), ("/_/api/default/status", 4)])
async def test_a_body_that_states_no_length_and_goes_on(site, path, mib):
    piece = b"%x\r\n%s\r\n" % (MIB, bytes(MIB))
    async with connected(site.url) as (reader, writer):
        with growing_at_most(mib + SLACK, site.gateway):
            writer.write(site.head(path, "Transfer-Encoding: chunked"))
            for _ in range(mib + 2 * SLACK):
                writer.write(piece)
                await writer.drain()
            reply = await reader.readuntil(b"}")
    assert reply.startswith(b"HTTP/1.1 413") and b"at most %d MiB" % mib in reply


@both_servers
async def test_a_crowd_of_connections_that_never_greet_costs_little_and_keeps_no_one_out(site, which):
    pid, url = site.server(which)
    with contextlib.ExitStack() as stack, growing_at_most(SLACK, pid):
        for _ in range(9):
            for link, _ in await asyncio.gather(*(dial(url) for _ in range(64))):
                stack.callback(link.abort)
        async with kt.AsyncClient(site.url, site.token) as newcomer:
            assert await (await kt.Cls.from_name_async("kit", client=newcomer)).echo(1) == 1


async def test_a_project_with_too_many_files_is_not_read_to_its_end(tmp_path):
    (folder := tmp_path / "folder").mkdir()
    for number in range(1500):
        (folder / str(number)).touch()
        (tmp_path / f"link-{number}").symlink_to(folder)
    with (
        growing_at_most(256, os.getpid()),
        pytest.raises(kt.LimitExceeded, match=r"more than 200,000 files.*\.ktignore"),
    ):
        package_path(tmp_path)


@pytest.mark.parametrize("limit", ["200,000 files", "32 GiB", "64 MiB"])
async def test_the_gateway_holds_a_manifest_to_the_limits_too(site, limit):
    rows = b"[]," * (4 * MIB) + b"[]" if "files" in limit else b'["a","%s",%d,false]' % (b"0" * 64, 33 * GIB)
    digest = digest_of(manifest := b'{"version":1,"files":[%s],"case":"%s"}' % (rows, limit.encode()))
    await push(site.client._operate, {digest: manifest})
    if limit == "64 MiB":
        os.truncate(next(site.home.root.rglob(digest)), GIB // 2)  # quicker than sending that much
    spec = dataclass_codec.dump(ServiceSpec(Code(Target("fn", "f", module="m", qualname="f"), digest)))
    with growing_at_most(64 + SLACK, site.gateway), pytest.raises(kt.LimitExceeded, match=limit):
        await anext(site.client._follow("deploy", {"name": "large", "spec": spec}))


async def test_a_full_queue_of_jobs_stays_on_disk_and_refuses_the_next(site):
    await (await site.kit.echo.spawn(1)).result()
    with growing_at_most(SLACK, site.gateway):
        # Spawning this many would take a minute. They are not due, so none runs.
        with contextlib.closing(sqlite3.connect(next(site.home.root.rglob("jobs.sqlite")))) as db, db:
            db.executemany(
                "INSERT INTO jobs (namespace, id, service, method, settings, created, due) "
                "VALUES ('default', ?, 'kit', 'echo', '{}', 0, 1e12)",
                ((str(number),) for number in range(100_000)),
            )
        with pytest.raises(kt.LimitExceeded, match="100,000 unfinished jobs"):
            await site.kit.echo.spawn(2)
        await (await site.client.job("0")).cancel()
        assert await (await site.kit.echo.spawn(3)).result() == 3
