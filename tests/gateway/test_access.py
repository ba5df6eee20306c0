"""Who gets in: every route and operation, with every wrong kind of token."""

import asyncio

import httpx
import pytest

import aiokt as kt
from aiokt.wire import plain, shapes
from aiokt.wire.blobs import digest_of
from aiokt.wire.dial import dial
from aiokt.wire.failures import unpack_failure
from aiokt.wire.manifest import Entry, pack_manifest
from aiokt.wire.spec import Code, ServiceSpec, Target
from aiokt.wire.version import PROTOCOL, VERSION
from aiokt_gateway.routes import operations
from support.calculator import Calculator

pytestmark = pytest.mark.anyio

ROUTES = [
    ("POST", "/default/calculator/Calculator/add"),
    ("GET", "/default/calculator/health"),
    ("GET", "/default/calculator"),
    ("GET", "/default/calculator/http/"),
    ("POST", "/default/absent/f"),
    *(("POST", f"/_/api/default/{name}") for name in operations.registry.OPERATIONS),
]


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
    return made | {"wrong": "kt_wrong", "forged": "service.calculator." + "0" * 64}


def bearer(token):
    return {"Authorization": f"Bearer {token}"} if token else {}


@pytest.mark.parametrize("which", ["none", "wrong", "forged", "revoked", "foreign"])
async def test_no_route_lets_a_stranger_in(http, url, tokens, which):
    token = tokens.get(which)
    for method, path in ROUTES:
        reply = await http.request(method, path, headers=bearer(token))
        assert (path, reply.status_code) == (path, 403 if which == "foreign" else 401)
        assert token is None or token not in reply.text
    with pytest.raises(kt.AuthError):
        await kt.AsyncClient(url, token or "none").services()


async def test_a_call_token_calls_and_looks_but_changes_nothing(http, url, tokens):
    reply = await http.post(ROUTES[0][1], json={"args": [1, 2]}, headers=bearer(tokens["caller"]))
    assert reply.json() == 3
    allowed = set()
    async with kt.AsyncClient(url, tokens["caller"]) as client:
        for name in operations.registry.OPERATIONS:
            with pytest.raises((kt.AuthError, kt.ProtocolError)) as refusal:
                await client._operate(name, {"no such argument": 1})
            if refusal.type is not kt.AuthError:
                allowed.add(name)
    assert {name for name in allowed if not name.startswith("jobs.")} <= {
        "lookup",
        "metrics",
        "services",
        "status",
        "watch",
    }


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


async def test_arguments_that_are_nested_without_end_are_the_callers_fault(http, tokens):
    reply = await http.post("/_/api/default/status", content=b"[" * 100_000, headers=bearer(tokens["caller"]))
    assert reply.status_code == 400


async def test_health_needs_no_token_and_names_the_version(http):
    assert (await http.get("/health")).json()["version"] == VERSION


async def test_a_service_can_be_opened_to_callers_without_a_token(http):
    remote = await kt.cls(Calculator, name="open").to_async(kt.Compute().serving(auth=False))
    assert (await http.post(remote.endpoint("add"), json={"args": [1, 2]})).json() == 3


async def test_a_page_from_another_origin_is_given_no_permission(http):
    headers = {"Origin": "http://page.invalid", "Access-Control-Request-Method": "POST"}
    reply = await http.options(ROUTES[0][1], headers=headers)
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
        await anext(owner._follow("deploy", {"name": "evil", "spec": shapes.dump(spec)}))
    assert "evil" not in {status.name for status in await owner.services()}


async def test_a_body_past_the_limit_is_refused_before_it_is_read(url, tokens):
    reader, writer = await asyncio.open_connection(*url.removeprefix("http://").split(":"))
    head = f"POST {ROUTES[0][1]} HTTP/1.1\r\nHost: x\r\nX-Aiokt-Token: {tokens['caller']}\r\n"
    writer.write(f"{head}Content-Length: {2**30}\r\n\r\n".encode())
    assert b" 413 " in await reader.readline()
    writer.close()
