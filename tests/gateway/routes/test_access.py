"""Who gets in: every route and operation, with every wrong kind of token. And what is refused even so."""

import asyncio
import itertools
import os

import httpx
import pytest
from websockets.asyncio.client import connect
from websockets.exceptions import InvalidStatus

import aiokt as kt
from aiokt.wire import codecs
from aiokt.wire.calls.job_values import seal
from aiokt.wire.calls.operations import PEER
from aiokt.wire.codecs import dataclass_codec, plain
from aiokt.wire.codecs.failures import unpack_failure
from aiokt.wire.schema.spec import Code, ServiceSpec, Target
from aiokt.wire.storage.blobs import digest_of
from aiokt.wire.storage.manifest import Entry, pack_manifest
from aiokt.wire.transport.dial import dial
from aiokt.wire.version import PROTOCOL, VERSION
from aiokt_gateway.http import app
from aiokt_gateway.routes import api
from aiokt_gateway.routes.operations.registry import OPERATIONS
from support.calculator import Calculator
from support.faults.site import connected, start
from support.pods import result
from support.strangers import sole_answer

pytestmark = pytest.mark.anyio

ADD = "/default/calculator/Calculator/add"
OPEN_TO_ALL = {"/health", "/_/dashboard", "/_/dashboard/{file:path}"}
OPEN_TO_CALLERS = {"lookup", "metrics", "services", "status", "watch"} | {
    f"jobs.{verb}"
    for verb in ("add", "cancel", "delete", "get", "logs", "result", "results", "retry", "spawn")
}
OPEN_TO_CALLERS |= {"sessions.hold", *(f"replays.{verb}" for verb in ("forget", "keep", "missing", "write"))}
OPEN_TO_CALLERS |= {"for_own_shards", "gateways", "history", "info", "overview"}
OPEN_TO_CALLERS |= {
    f"batches.{verb}"
    for verb in ("add", "cancel", "delete", "get", "inputs", "open", "progress", "results", "retry")
}
OPEN_TO_CALLERS |= {f"waits.{verb}" for verb in ("get", "grow", "refuse", "report", "summary")}
OPEN_TO_CALLERS |= {f"data.{verb}" for verb in ("begin", "write", "commit", "open", "read", "relay", "pods")}
OPEN_TO_CALLERS |= {f"data.{verb}" for verb in ("delete", "review", "renew", "release")}
OPEN_TO_SERVICES = {
    f"keys.{verb}" for verb in ("begin", "put", "open", "list", "remove", "usage", "join", "leave")
}
# One check stands before all that is under /<namespace>/<service>, whatever follows.
SERVICE_PATHS = [
    f"/default/{service}{rest}"
    for service in ("calculator", "calculator:32300", "absent")
    for rest in ("", "/health", "/http/", "/Calculator/add")
]
ROUTES = {
    *itertools.product(("GET", "HEAD", "POST", "PUT", "DELETE", "OPTIONS"), SERVICE_PATHS),
    *(
        (method, route.path.format(namespace="default", operation=name))
        for route in app.ROUTES
        if route.path not in OPEN_TO_ALL
        for method in route.methods
        for name in OPERATIONS
    ),
}
STRANGERS = ["none", "wrong", "forged", "revoked", "foreign", "torn down"]


@pytest.fixture(scope="module")
async def owner():
    async with kt.testing.gateway() as client:
        await kt.cls(Calculator).to_async(kt.Compute())
        yield client


@pytest.fixture(scope="module")
async def url(owner):
    return (await owner._session()).address.url


@pytest.fixture(scope="module")
async def http(url):
    async with httpx.AsyncClient(base_url=url, trust_env=False, timeout=60) as client:
        yield client


@pytest.fixture(scope="module")
async def tokens(owner):
    made = {
        "caller": await owner._operate("tokens.create", {"name": "caller", "scope": "call"}),
        "revoked": await owner._operate("tokens.create", {"name": "revoked", "scope": "deploy"}),
        "foreign": await owner._operate("tokens.create", {"name": "foreign", "scope": "deploy"}, "other"),
    }
    await owner._operate("tokens.revoke", {"name": "revoked"})
    former = await kt.cls(Calculator, name="former").to_async(kt.Compute())
    for which, remote in ("service", await kt.Cls.from_name_async("calculator")), ("torn down", former):
        [[_, token, _]] = await remote.compute.run_bash_async("echo $AIOKT_TOKEN")
        made[which] = token.strip()
    await former.teardown()
    return made | {"wrong": "kt_wrong", "forged": "service.calculator." + "0" * 64}


def bearer(token):
    return {"Authorization": f"Bearer {token}"} if token else {}


@pytest.mark.parametrize("which", STRANGERS)
async def test_no_route_lets_a_stranger_in(http, url, tokens, which):
    token, status = tokens.get(which), 403 if which == "foreign" else 401
    for method, path in sorted(ROUTES):
        reply = await http.request(method, path, headers=bearer(token) | {"Origin": "http://page.invalid"})
        if (which, path) == ("foreign", "/metrics"):  # it names no namespace, and shows the token's own
            assert reply.status_code == 200 and "calculator" not in reply.text
        else:
            assert (method, path, reply.status_code) == (method, path, status)
        assert token is None or token not in reply.text
        assert "access-control-allow-origin" not in reply.headers
    for path in SERVICE_PATHS:
        with pytest.raises(InvalidStatus, match=str(status)):
            await connect(url.replace("http", "ws", 1) + path, additional_headers=bearer(token), proxy=None)


@pytest.mark.parametrize("which", STRANGERS)
async def test_the_channel_runs_no_call_or_operation_for_a_stranger(url, tokens, which):
    link, _ = await dial(url, headers={"Origin": "http://page.invalid"})
    calls = [("calculator", "add", {"args": [1]}), *((PEER, name, {}) for name in OPERATIONS)]
    assert type(await sole_answer(link, {"token": tokens.get(which)}, calls)) is kt.AuthError


@pytest.mark.parametrize("which", ["caller", "service"])
async def test_a_call_token_calls_and_looks_but_changes_nothing(http, url, tokens, which):
    token, nonsense = tokens[which], {"no such argument": 1}
    allowed = OPEN_TO_CALLERS | (OPEN_TO_SERVICES if which == "service" else set())
    assert (await http.post(ADD, json={"args": [1, 2]}, headers=bearer(token))).json() == 3
    async with kt.AsyncClient(url, token) as client:
        for name in OPERATIONS:
            with pytest.raises(kt.ProtocolError if name in allowed else kt.AuthError):
                await client._operate(name, nonsense)
            reply = await http.post(f"/_/api/default/{name}", json=nonsense, headers=bearer(token))
            refusal = 400 if name in allowed else 403
            assert reply.status_code == (refusal if name in api._OFFERED else 404), name


async def test_a_call_token_gains_nothing_by_what_gateways_and_workers_ask(url, tokens):
    async with kt.AsyncClient(url, tokens["caller"]) as client:
        for name, refusal in ("tokens.refresh", kt.AuthError), ("tokens.list", kt.ProtocolError):
            with pytest.raises(refusal):
                await client._operate("for_own_shards", {"operation": name, "arguments": {}, "shards": [0]})
        with pytest.raises(kt.AuthError, match="own workers"):
            await client._operate("waits.grow", {"name": "calculator"})


async def test_a_deploy_token_neither_stops_the_gateway_nor_reaches_another_namespaces_blobs(
    owner, url, tokens
):
    spec = (await owner._operate("describe", {"name": "calculator"}))["spec"]
    digests = {"digests": [spec["code"]["manifest"]]}
    assert await owner._operate("blobs.missing", digests) == []
    async with kt.AsyncClient(url, tokens["foreign"], namespace="other") as client:
        assert await client._operate("blobs.missing", digests) == digests["digests"]
        with pytest.raises(ValueError, match="upload"):
            await anext(client._follow("deploy", {"name": "copy", "spec": spec}))
        with pytest.raises(kt.AuthError):
            await client._operate("shutdown", {"if_idle": True})


class Marker:
    """Loading its pickle makes a directory."""

    def __init__(self, path):
        self._path = str(path)

    def __reduce__(self):
        return os.mkdir, (self._path,)


async def test_a_pickle_is_never_loaded_where_none_is_allowed(owner, tmp_path):
    body = codecs.encode_call((Marker(tmp_path / "loaded"),), {}, "pickle")
    caller = (await owner._session()).caller
    for options in {}, {"broadcast": True}, {"http": True}, {"asgi": True}, {"codec": "msgpack"}:
        request = start(caller, "calculator", "add", body, **{"codec": "pickle"} | options)
        with pytest.raises((kt.SerializationError, kt.MethodNotFound)):
            await result(request)
    job = {
        "name": "calculator",
        "id": "pickled",
        "method": "add",
        "arguments": seal("arguments", {None: body}),
    }
    await owner._operate("jobs.spawn", job | {"settings": {"options": {"codec": "pickle"}}})
    with pytest.raises(kt.SerializationError, match="not allowed"):
        await (await owner.job("pickled")).result()
    assert not (tmp_path / "loaded").exists()
    codecs.decode_call(body, "pickle")
    assert (tmp_path / "loaded").exists()


async def test_revoking_a_token_ends_the_sessions_that_hold_it(owner, url):
    token = await owner._operate("tokens.create", {"name": "brief", "scope": "call"})
    async with kt.AsyncClient(url, token) as client:
        calculator = await kt.Cls.from_name_async("calculator", client=client)
        call = asyncio.create_task(calculator.hang())
        await calculator.until("started")
        await owner._operate("tokens.revoke", {"name": "brief"})
        with pytest.raises((kt.CallLost, kt.AuthError)):
            await call
        with pytest.raises(kt.AuthError):
            await calculator.add(1)


async def test_a_stream_over_http_tells_a_revoked_token_nothing_more(owner, http):
    remote = await kt.cls(Calculator, name="watched").to_async(kt.Compute())
    token = await owner._operate("tokens.create", {"name": "watcher", "scope": "call"})
    async with http.stream(
        "POST", "/_/api/default/watch", json={"name": "watched"}, headers=bearer(token)
    ) as reply:
        lines = reply.aiter_lines()
        assert "ready" in await anext(lines)
        await owner._operate("tokens.revoke", {"name": "watcher"})
        await remote.teardown()
        assert not [line async for line in lines if "stopping" in line]


async def test_health_needs_no_token_and_names_the_version(http):
    assert (await http.get("/health")).json()["version"] == VERSION


async def test_a_service_can_be_opened_to_callers_without_a_token(http):
    remote = await kt.cls(Calculator, name="open").to_async(kt.Compute().serving(auth=False))
    assert (await http.post(remote.endpoint("add"), json={"args": [1, 2]})).json() == 3


async def test_a_page_from_another_origin_is_given_no_permission(http):
    headers = {"Origin": "http://page.invalid", "Access-Control-Request-Method": "POST"}
    reply = await http.options(ADD, headers=headers)
    assert reply.status_code == 401 and "access-control-allow-origin" not in reply.headers


async def test_another_protocol_is_told_both_versions(url):
    link, _ = await dial(url)
    link.write(plain.pack({"protocol": PROTOCOL + 1, "version": "99.0"}))
    error = unpack_failure(plain.unpack(await link.read())["failure"])
    link.close()
    assert type(error) is kt.VersionMismatchError and "99.0" in str(error) and VERSION in str(error)


async def test_a_malformed_message_ends_only_its_own_connection(owner, url, tokens):
    link, _ = await dial(url)
    link.write(plain.pack({"protocol": PROTOCOL, "token": tokens["caller"]}))
    await link.read()
    link.deliver_to(lambda message: None)
    link.write(b"\xc1 not msgpack")
    await link.wait_closed()
    assert "must be the msgpack array" in str(link.fault)
    assert (await owner.status("calculator")).state == "ready"


async def test_a_manifest_path_that_leaves_its_directory_is_refused(owner):
    manifest = pack_manifest([Entry("xx/evil.py", digest_of(b""), 0, False)]).replace(b"xx/", b"../")
    pieces = [[digest_of(data), 0, data, True] for data in (manifest, b"")]
    await owner._operate("blobs.write", {"upload": "0" * 32, "pieces": pieces})
    spec = ServiceSpec(Code(Target("fn", "f", module="evil", qualname="f"), digest_of(manifest)))
    with pytest.raises(ValueError, match=r"\.\./evil\.py"):
        await anext(owner._follow("deploy", {"name": "evil", "spec": dataclass_codec.dump(spec)}))
    assert "evil" not in {status.name for status in await owner.services()}


async def test_a_body_past_the_limit_is_refused_before_it_is_read(url, tokens):
    head = f"POST {ADD} HTTP/1.1\r\nHost: x\r\nX-Aiokt-Token: {tokens['caller']}\r\n"
    async with connected(url) as (reader, writer):
        writer.write(f"{head}Content-Length: {2**30}\r\n\r\n".encode())
        assert b" 413 " in await reader.readline()
