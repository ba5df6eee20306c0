"""What an API key may do, and all that it may not, on a real gateway."""

import asyncio
import contextlib
import itertools
import re
import types
from functools import partial

import httpx
import pytest
from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosed, InvalidStatus

import aiokt as kt
from aiokt.wire import codecs
from aiokt.wire.protocol import frames
from aiokt_gateway.http import app
from aiokt_gateway.routes import api
from aiokt_gateway.routes.operations.registry import OPERATIONS
from support import shop
from support.faults.site import start
from support.pods import result

pytestmark = pytest.mark.anyio

ECHO = "/default/shop/Shop/echo"
OPEN_TO_KEYS = {"lookup", "info", "services", "status", "sessions.hold", "for_own_shards"}
OPEN_TO_KEYS |= {f"jobs.{verb}" for verb in ("add", "cancel", "delete", "get", "result", "results", "retry")}
OPEN_TO_KEYS |= {
    f"batches.{verb}"
    for verb in ("add", "cancel", "delete", "get", "inputs", "open", "progress", "results", "retry")
}
OPEN_TO_KEYS |= {f"data.{verb}" for verb in ("open", "read", "relay", "pods")}
HARMLESS_OPTIONS = {"codec", "timeout", "run_timeout", "priority", "affinity", "model_id", "workers", "trace"}
HARMLESS_OPTIONS |= {"spans", "replica", "session", "refs", "resume"}
IGNORED_OPTIONS = {"logs", "terminal", "via", "wait", "apart", "apart_for"}

_numbers = itertools.count()


@pytest.fixture(scope="module")
async def site():
    async with kt.testing.gateway() as owner:
        remote, other, _ = await asyncio.gather(
            kt.cls(shop.Shop, name="shop").to_async(
                kt.Compute(allowed_serialization=["msgpack", "json", "pickle"])
            ),
            kt.cls(shop.Shop, name="shop-inner").to_async(kt.Compute()),
            kt.asgi(shop.app, name="web").to_async(kt.Compute()),
        )
        address = (await owner._session()).address
        async with httpx.AsyncClient(base_url=address.url, trust_env=False, timeout=60) as http:
            yield types.SimpleNamespace(
                owner=owner, shop=remote, other=other, http=http, url=address.url, token=address.token
            )


@pytest.fixture
async def new_key(site):
    async def make(services=("shop", "web"), **limits):
        name = f"key-{next(_numbers)}"
        token = await site.owner._operate("tokens.create", {"name": name, "services": services, **limits})
        client = await stack.enter_async_context(kt.AsyncClient(site.url, token))
        return ApiKey(site, name, token, client)

    async with contextlib.AsyncExitStack() as stack:
        yield make


class ApiKey:
    def __init__(self, site, name, token, client):
        self.name, self.token, self.client = name, token, client
        self.headers = {"Authorization": f"Bearer {token}"}
        self._site = site

    async def shop(self):
        return await kt.Cls.from_name_async("shop", client=self.client)

    async def post(self, path=ECHO, body=None, **headers):
        return await self._site.http.post(path, json=body or {"args": [1]}, headers=self.headers | headers)

    def socket(self, path="/default/web/http/"):
        return connect(f"ws{self._site.url[4:]}{path}", additional_headers=self.headers, proxy=None)

    async def figures(self):
        text = (await self._site.http.get("/metrics", headers={"X-Aiokt-Token": self._site.token})).text
        found = re.findall(
            rf'^aiokt_api_key_(\w+)\{{api_key="{self.name}",n.*"shop"\}} (.*)', text, re.MULTILINE
        )
        return {name: float(value) for name, value in found if name.endswith(("_total", "_count"))}


async def results_of(batch):
    return [each async for each in batch.results()]


async def test_a_key_calls_its_services_in_every_way(new_key, capsys):
    key = await new_key()
    remote = await key.shop()
    assert await remote.echo(b"x" * 2**20) == b"x" * 2**20
    assert await remote.echo.map([1, 2]) == [1, 2]
    assert await (await remote.echo.spawn(3)).result() == 3
    assert len(await (await remote.large.spawn()).result()) == 17 * 2**20
    assert await results_of(await remote.echo.spawn_map([4, 5])) == [4, 5]
    async with remote.session() as session:
        assert await session.echo(6) == 6
    assert (await key.post()).json() == 1
    seen = (await key.post("/default/web/http/v1/chat")).json()
    assert "host" in seen and "authorization" not in seen
    async with key.socket() as socket:
        await socket.send("hello")
        assert await socket.recv() == "hello"
    assert "what the service prints" not in "".join(capsys.readouterr())


async def test_every_operation_is_closed_to_a_key_unless_it_is_listed(new_key):
    key, nonsense = await new_key(), {"no such argument": 1}
    for name in OPERATIONS:
        with pytest.raises(kt.ProtocolError if name in OPEN_TO_KEYS else kt.AuthError):
            await key.client._operate(name, nonsense)
        refusal = 404 if name not in api._OFFERED else 400 if name in OPEN_TO_KEYS else 403
        assert (await key.post(f"/_/api/default/{name}", nonsense)).status_code == refusal, name
        if OPERATIONS[name].merge and name not in OPEN_TO_KEYS:
            with pytest.raises(kt.AuthError):
                await key.client._operate(
                    "for_own_shards", {"operation": name, "arguments": {}, "shards": [0]}
                )
        if name in OPEN_TO_KEYS and "name" in OPERATIONS[name].signature.parameters:
            with pytest.raises(kt.ServiceNotFound):
                await key.client._operate(name, {"name": "shop-inner"})


async def test_every_route_of_the_gateways_own_gives_a_key_nothing_that_a_stranger_lacks(site, new_key):
    key = await new_key()
    for route in app.ROUTES:
        path = route.path_format.format(namespace="default", operation="metrics", file="main.js")
        for method in route.methods:
            with_key, without = [await site.http.request(method, path, headers=h) for h in (key.headers, {})]
            assert with_key.status_code == 403 or with_key.content == without.content, path
            assert with_key.status_code == 403 or without.status_code < 400, path


async def test_every_call_option_is_closed_to_a_key_unless_it_is_listed(new_key):
    caller = (await (await new_key()).client._session()).caller
    body = codecs.encode_call((1,), {}, "msgpack")
    options = {
        name: kind(1)
        for name, kind in frames._OPTION_TYPES.items()
        if kind and name not in HARMLESS_OPTIONS | IGNORED_OPTIONS
    }
    for name, value in [*options.items(), ("a later one", 1), ("priority", 1), ("codec", "pickle")]:
        with pytest.raises(kt.AuthError, match="API key"):
            await result(start(caller, "shop", "echo", body, **{name: value}))


async def test_nor_does_a_key_get_pickle_or_priority_by_another_way(new_key):
    key = await new_key()
    for header in {"X-Serialization": "pickle"}, {"X-Aiokt-Priority": "1"}:
        assert (await key.post(**header)).status_code == 403
    for options in {"serialization": "pickle"}, {"priority": 1}, {"retries": 11}:
        echo = (await key.shop()).echo.options(**options)
        with pytest.raises(kt.AuthError):
            await echo.spawn(1)
        with pytest.raises(kt.AuthError):
            await echo.spawn_map([1])


async def test_a_key_cannot_tell_another_service_from_none(site, new_key):
    key = await new_key(("shop", "shop-inne"))  # close enough for a hint at the other
    assert [status.name for status in await key.client.services()] == ["shop"]
    status = await key.client.status("shop")
    assert (status.state, status.replicas, status.events, status.revisions) == ("ready", (), (), ())
    for rest in "", "/health", "/http/", "/Shop/echo":
        there, absent = [await key.post(f"/default/{name}{rest}") for name in ("shop-inner", "shop-outer")]
        assert (there.status_code, there.text.replace("inner", "outer")) == (404, absent.text)
    assert "shop-inner" not in (await key.post("/default/shop-inne/health")).text
    with pytest.raises(InvalidStatus, match="404"):
        await key.socket()
    caller, body = (await key.client._session()).caller, codecs.encode_call((1,), {}, "msgpack")
    for name in "shop-inner", "shop-inne":
        with pytest.raises(kt.ServiceNotFound, match="for this API key"):
            await result(start(caller, name, "echo", body))
    assert await site.other.count() == 0


async def test_a_key_has_no_job_or_batch_but_its_own(site, new_key):
    keys = await new_key(), await new_key()
    handles = [site.shop, *[await key.shop() for key in keys]]
    jobs = [await each.echo.options(job_id="same").spawn(n) for n, each in enumerate(handles)]
    batches = [await each.echo.spawn_map([n], name="same") for n, each in enumerate(handles)]
    assert [(job.id, await job.result()) for job in jobs] == [("same", n) for n in range(3)]
    assert [await results_of(batch) for batch in batches] == [[0], [1], [2]]

    [stored] = [job.id for job in await site.owner.jobs() if job.id.startswith(f"{keys[0].name}.")]
    assert await (await site.owner.job(stored)).result() == 1
    await jobs[2].delete()
    await batches[2].delete()
    for name in "same", stored:
        for operation in "get", "result", "cancel":
            with pytest.raises(kt.JobNotFound):
                await keys[1].client._operate(f"jobs.{operation}", {"id": name})
        with pytest.raises(kt.JobNotFound):
            await keys[1].client.batch(name)
    asked = {"name": "shop", "id": (await site.owner._operate("batches.get", {"batch": "same"}))["id"]}
    for operation, more in {
        "add": {"first": 1, "run": b"\x90", "last": True},
        "inputs": {"item": 0},
        "results": {"place": 0, "ordered": True},
        "retry": {"step": 1},
        **{verb: {} for verb in ("progress", "cancel", "delete")},
    }.items():
        with pytest.raises(kt.JobNotFound):
            await keys[1].client._operate(f"batches.{operation}", asked | more)
    assert (await jobs[0].result(), await results_of(batches[0])) == (0, [0])


async def test_one_key_cannot_use_up_a_services_batches(new_key):
    def begin(key, name):
        return key.client._operate(
            "batches.open", {"name": "shop", "batch": name, "method": "echo", "settings": {}}
        )

    greedy, other = await new_key(), await new_key()
    for number in *range(10), 0:
        await begin(greedy, f"b{number}")
    with pytest.raises(kt.LimitExceeded, match="this API key has 10"):
        await begin(greedy, "more")
    await begin(other, "more")


async def test_a_key_stores_no_data(new_key):
    remote = await (await new_key()).shop()
    with pytest.raises(kt.AuthError):
        await remote.echo.spawn(bytes(17 * 2**20))
    with pytest.raises(kt.AuthError):
        await remote.echo.options(by_ref=True)(1)


async def test_a_key_is_told_of_an_error_but_shown_no_source(site, new_key):
    async def ways_to_fail(remote):
        job, batch = await remote.fail.spawn(), await remote.fail.spawn_map([1])
        return await asyncio.gather(remote.fail(), job.result(), results_of(batch), return_exceptions=True)

    key = await new_key()
    for remote, is_shown in (site.shop, True), (await key.shop(), False):
        for group in await ways_to_fail(remote):
            [inner] = group.exceptions
            assert inner.args == ("inner",)
            assert ["a line of source" in each.remote_traceback for each in (group, inner)] == [is_shown] * 2
    reply = await key.post("/default/shop/Shop/fail")
    assert (reply.status_code, reply.json()["error_type"]) == (500, "ExceptionGroup")
    assert "a line of source" not in reply.text


async def test_a_key_is_not_told_why_its_service_cannot_start(site, new_key, tmp_path):
    async def open_session(remote):
        async with remote.session():
            pass

    key, marker = await new_key(("fragile",)), str(tmp_path / "started")
    own = await kt.cls(shop.Fragile, name="fragile").to_async(kt.Compute(), init_args={"marker": marker})
    try:
        remote = await kt.Cls.from_name_async("fragile", client=key.client)
        [replica] = (await site.owner.status("fragile")).replicas
        with pytest.raises(kt.WorkerCrashed):
            await remote.die()
        batch = await remote.die.spawn_map([1], name="waits")
        asked = {
            "name": "fragile",
            "id": (await key.client._operate("batches.get", {"batch": "waits"}))["id"],
        }
        while "hunter2" not in str(await site.owner._operate("batches.progress", asked | {"wait": True})):
            pass

        page = await key.client._operate("batches.results", asked | {"place": 0, "ordered": True})
        for trouble in (await batch.progress()).trouble, page["progress"]["trouble"]:
            assert trouble and "hunter2" not in trouble
        for handle, is_shown in (own, True), (remote, False):
            pinned = handle.options(replica=replica.name)
            for attempt in pinned.die, partial(open_session, pinned):
                with pytest.raises(kt.ServiceHealthError) as failure:
                    await attempt()
                assert ("hunter2" in f"{failure.value!r} {vars(failure.value)}") == is_shown
    finally:
        await own.teardown()


async def test_the_namespace_can_name_every_batch_of_a_key(site, new_key):
    key = await new_key()
    remote = await key.shop()
    with pytest.raises(ValueError, match="200 printable"):
        await remote.echo.spawn_map([1], name="n" * 200)
    await remote.echo.spawn_map([1], name="n" * 120)
    rows = await site.owner._operate("batches.list", {})
    [stored] = [row["name"] for row in rows if row["name"].startswith(f"{key.name}.")]
    assert await results_of(await site.owner.batch(stored)) == [1]


async def test_one_allowance_covers_every_way_in_and_is_counted(site, new_key):
    key, bystander = await new_key(rate_limit="5/h"), await new_key(rate_limit="5/h")
    remote, before = await key.shop(), await site.shop.count()
    await remote.echo(1)
    assert (await key.post("/default/shop/Shop/fail")).status_code == 500
    assert (await key.post("/default/web/http/")).status_code == 200
    spawned = await asyncio.gather(*map(remote.echo.spawn, range(3)), return_exceptions=True)
    assert [type(each) for each in spawned] == [kt.Job, kt.Job, kt.RateLimited]
    assert [await job.result() for job in spawned[:2]] == [0, 1]

    for path in ECHO, "/default/web/http/":
        reply = await key.post(path)
        assert (reply.status_code, reply.json()["error_type"]) == (429, "RateLimited")
        assert 400 < int(reply.headers["retry-after"]) <= 720
    with pytest.raises(InvalidStatus, match="429"):
        await key.socket()
    with pytest.raises(kt.RateLimited, match=f"{key.name} is over its limit of 5/h") as refusal:
        await remote.echo(bytes(2**20))
    assert 400 < refusal.value.retry_after <= 720
    with pytest.raises(kt.RateLimited):
        async with remote.session():
            pass
    assert await site.shop.count() == before + 3
    assert (await bystander.post()).status_code == 200
    assert await key.figures() == {
        "calls_total": 2,
        "call_errors_total": 1,
        "call_duration_seconds_count": 2,
        "jobs_total": 2,
        "rate_limited_total": 4,
    }
    await site.owner._operate("tokens.revoke", {"name": key.name})
    assert await key.figures() == {}


async def test_a_map_and_a_batch_wait_for_the_allowance_and_run_each_item_once(site, new_key):
    remote, before = await (await new_key(rate_limit="100/s")).shop(), await site.shop.count()
    assert await results_of(await remote.echo.spawn_map(range(150))) == list(range(150))
    assert await remote.echo.map(range(150)) == list(range(150))
    assert await site.shop.count() == before + 300


@pytest.mark.parametrize("end", ["revoked", "expired"])
async def test_what_a_key_has_open_ends_with_it(site, new_key, end):
    async def hold_open(key):
        async with contextlib.AsyncExitStack() as stack:
            socket = await stack.enter_async_context(key.socket())
            items = await stack.enter_async_context((await key.shop()).endless())
            request = site.http.stream("POST", "/default/shop/Shop/endless", headers=key.headers)
            reply = (await stack.enter_async_context(request)).raise_for_status()
            assert await anext(items) == "first"
            if end == "revoked":
                await site.owner._operate("tokens.revoke", {"name": key.name})
            assert "expired, or was revoked" in (await reply.aread()).decode()
            with pytest.raises((kt.CallLost, kt.AuthError)):
                await anext(items)
            with pytest.raises(ConnectionClosed):
                await socket.recv()
            return key

    for lifetime in [None] if end == "revoked" else [1, 4, 16, 64]:  # it may not last until all are open
        with contextlib.suppress(kt.AuthError, kt.CallLost, InvalidStatus, httpx.HTTPStatusError):
            key = await hold_open(await new_key(lifetime=lifetime))
            break
    await site.shop.until_cancelled()
    reply = await key.post()
    assert reply.status_code == 401 and end in reply.json()["message"]
    with pytest.raises(kt.AuthError, match=end):
        await key.shop()


async def test_a_token_that_expires_keeps_its_scope_and_makes_none_that_outlasts_it(site):
    token = await site.owner._operate("tokens.create", {"name": "ci", "scope": "deploy", "lifetime": 3600})
    async with kt.AsyncClient(site.url, token) as client:
        assert len(await client.services()) == 3
        await client._operate("tokens.create", {"name": "briefer", "lifetime": 60})
        for lifetime in None, 3601:
            with pytest.raises(kt.AuthError, match="outlasts"):
                await client._operate("tokens.create", {"name": "longer", "lifetime": lifetime})


@pytest.mark.parametrize(
    ("limits", "complaint"),
    [
        ({"services": ["shop"], "scope": "deploy"}, "only with --scope call"),
        ({"services": ["Not a name"]}, "a service's name"),
        ({"services": ["shop"], "rate_limit": "0/s"}, "whole number"),
        ({"rate_limit": "5/s"}, "name its services"),
        ({"lifetime": 0}, "above 0"),
        ({"lifetime": float("nan")}, "above 0|finite"),
    ],
)
async def test_limits_that_make_no_sense_are_refused(site, limits, complaint):
    with pytest.raises((ValueError, kt.ProtocolError), match=complaint):
        await site.owner._operate("tokens.create", {"name": "odd", **limits})
