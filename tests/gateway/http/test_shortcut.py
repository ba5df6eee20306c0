"""Small calls skip ASGI. Whatever their bytes do, a caller cannot tell."""

import asyncio
import contextlib
import random

import h11
import pytest

import aiokt as kt
from aiokt._client.connection.local import gateway_status
from aiokt.wire.host.home import LocalHome
from support.calculator import Calculator

pytestmark = pytest.mark.anyio

NO_SHORTCUT = "Expect: nothing"


@pytest.fixture(scope="module")
async def calculator():
    async with kt.cls(Calculator).ephemeral(kt.Compute()) as remote:
        yield remote


@pytest.fixture
def post(calculator):
    def post(method, body="", *headers, token=None, to=calculator):
        lines = [
            f"POST /{to.namespace}/{to.service_name}/Calculator/{method} HTTP/1.1",
            "Host: here",
            f"Authorization: Bearer {token or LocalHome(kt.config.home).owner_token()}",
            f"Content-Length: {len(body)}",
            *headers,
        ]
        return "\r\n".join([*lines, "", body]).encode()

    return post


@contextlib.asynccontextmanager
async def connection():
    reader, writer = await asyncio.open_connection("127.0.0.1", gateway_status(kt.config.home)["port"])
    unread = b""

    async def reply():
        nonlocal unread
        client, body = h11.Connection(h11.CLIENT), b""
        client.send(h11.Request(method="GET", target="/", headers=[("Host", "here")]))
        if unread:
            client.receive_data(unread)
        while not isinstance(event := client.next_event(), h11.EndOfMessage):
            if event is h11.NEED_DATA:
                client.receive_data(await reader.read(65536))
            elif isinstance(event, h11.Data):
                body += event.data
            else:
                head = event
        unread = client.trailing_data[0]
        return head.status_code, body, dict(head.headers)

    with contextlib.closing(writer):
        yield writer, reply


async def test_the_reply_is_the_same_either_way(post):
    replies = []
    async with connection() as (writer, reply):
        for extra in "X-Any: thing", NO_SHORTCUT:
            writer.write(post("add", '{"args": [1, 2]}', "X-Request-ID: mine \t", extra))
            status, body, headers = await reply()
            assert headers.pop(b"date")
            replies.append((status, body, headers))
    assert replies[0] == replies[1] and replies[0][:2] == (200, b"3")


@pytest.mark.parametrize("seed", range(10))
async def test_any_split_and_any_pipelining_give_each_request_its_own_reply_in_order(calculator, post, seed):
    chance = random.Random(seed)
    smuggled = post("add", '{"args": [666]}').decode()

    def exchange(number):
        return chance.choice(
            [
                *[(post("add", f'{{"args": [{number}]}}'), 200, b"%d" % number)] * 4,
                (post("add", f'{{"args": ["x", "{"y" * 70_000}"]}}'), 200, b'"xyyy'),
                (post("add", smuggled), 400, b'{"error_type"'),
                (post("fail"), 404, b'{"error_type"'),
                (post("count", '{"args": [2]}'), 200, b"data: 0\n\ndata: 1\n\n"),
                (post("add", smuggled, token="wrong"), 401, b'{"error_type"'),
                (post("add", "", "X-Serialization: morse"), 400, b'{"error_type"'),
                (b"GET /health HTTP/1.1\r\nHost: here\r\n\r\n", 200, b'{"status"'),
            ]
        )

    async with connection() as (writer, reply):
        for _ in range(25):
            burst = [exchange(chance.randrange(600)) for _ in range(chance.choice([1, 1, 1, 2, 3]))]
            data = b"".join(request for request, _, _ in burst)
            while data:
                ends = [data.find(b"\r\n\r\n") + 4, data.find(b"POST", 1), chance.randrange(300), len(data)]
                size = max(chance.choice(ends), 1)
                writer.write(data[:size])
                data = data[size:]
                await calculator.add(0)  # the gateway has read that piece by now
            for _, expected_status, beginning in burst:
                status, body, _ = await reply()
                assert (status, body[: len(beginning)]) == (expected_status, beginning)


@pytest.mark.parametrize("later", [b"", b"GET /health HTTP/1.1\r\n"], ids=["alone", "with more behind"])
async def test_a_call_runs_once_and_is_cancelled_when_its_caller_leaves(post, later):
    async with kt.cls(Calculator).ephemeral(kt.Compute()) as remote:
        async with connection() as (writer, _):
            writer.write(post("hang", to=remote))
            await remote.until("started")
            writer.write(later)
            await remote.add(1)
            async with kt.AsyncClient() as client:
                [replica] = (await client.status(remote.service_name)).replicas
            assert replica.in_flight == 1
        await remote.until("cancelled")


async def test_a_caller_that_asks_for_it_has_its_connection_closed(post):
    async with connection() as (writer, reply):
        writer.write(post("add", '{"args": [1]}', "Connection: close"))
        assert (await reply())[2][b"connection"] == b"close"
