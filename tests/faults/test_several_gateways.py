"""Three gateways: each serves every route, all give one view, and the loss of one costs only time.

With `--faults` and `--calls` the last test is the long run, and prints its figures.
"""

import asyncio
import contextlib
import hashlib
import itertools
import json
import random
import re
import types
from functools import partial
from pathlib import Path

import pytest

import aiokt as kt
from aiokt._client.client import default_client
from aiokt.wire.schema.shards import shard_of
from support import visitor
from support.browser import CHROMIUM
from support.callers import small
from support.dashboard_tour import tour_through_kt_dashboard
from support.faults import informant
from support.faults.copies import copy_of
from support.faults.last_release import LastRelease
from support.faults.running import shuffled, suffer
from support.faults.several import SeveralStage, SeveralWorkload, balanced, gateway_pods
from support.faults.waiting import in_flight, status_when
from support.kube import until
from support.web import http_client

pytestmark = [pytest.mark.anyio, pytest.mark.cluster, pytest.mark.shared, pytest.mark.timeout(600)]


@pytest.fixture(scope="module")
async def site(several_gateways):
    """Three services, each with another owner."""
    client, namespace = default_client(), several_gateways.namespace
    owners, names = await balanced(several_gateways, client), {}
    for number in itertools.takewhile(lambda _: len(names) < 3, itertools.count()):
        if shard := shard_of(namespace, f"s{number}"):  # not 0, with which every client has a session
            names.setdefault(owners[shard], f"s{number}")
    first, second, third = names.values()
    with copy_of(visitor) as module:
        inside, limited, web = await asyncio.gather(
            kt.cls(module.Visitor, name=first).to_async(small(), stream_logs=False),
            kt.cls(module.Visitor, name=second).to_async(
                small().serving(concurrency=2, max_queued=7), stream_logs=False
            ),
            kt.asgi(module.app, name=third).to_async(small(), stream_logs=False),
        )
        pods = await asyncio.to_thread(gateway_pods, several_gateways)
        hosts = [pod["status"]["podIP"] for pod in pods.values()]
        token = (await client._session()).address.token

        async def fetch(host, method, path, body=None, token=token, **headers):
            return await inside.fetch(host, method, path, {"X-Aiokt-Token": token, **headers}, body)

        async def from_each(*request, **options):
            return await asyncio.gather(*(fetch(host, *request, **options) for host in hosts))

        yield types.SimpleNamespace(**locals())


async def test_every_gateway_serves_every_route_and_checks_the_token(site):
    path = f"/{site.namespace}/{site.second}"
    assert await site.from_each("POST", f"{path}/Visitor/echo", b'{"args": [7]}') == [(200, b"7")] * 3
    for status, method, where, options in [
        (200, "GET", f"{path}/health", {}),
        (200, "HEAD", f"{path}/health", {}),
        (401, "GET", f"{path}/health", {"token": "wrong"}),
        (404, "GET", f"{path}-not/health", {}),
    ]:
        assert [reply[0] for reply in await site.from_each(method, where, **options)] == [status] * 3
    asked = json.dumps({"name": site.second}).encode()
    for status, body in await site.from_each("POST", f"/_/api/{site.namespace}/status", asked):
        assert (status, json.loads(body)["state"]) == (200, "ready")
    assert await site.inside.call_on(site.second) == "nested"  # with a token that another owner made


async def test_an_app_cannot_tell_that_a_request_was_relayed(site):
    path, pieces = f"/{site.namespace}/{site.third}/http/a%20b?q=%C3%A9", [b"a" * 70_000, b"b"] * 40
    forged = {"X-Aiokt-Relayed": "key 1 1 203.0.113.9"}
    for body in pieces, b"".join(pieces):
        first, *others = [json.loads(reply[1]) for reply in await site.from_each("PUT", path, body, **forged)]
        assert others == [first, first] and first["client"] not in (*site.hosts, "203.0.113.9")
        assert (first["digest"], first["query"]) == (hashlib.sha256(b"".join(pieces)).hexdigest(), "q=%C3%A9")
        assert "x-aiokt-relayed" not in first["headers"]
    for host in site.hosts:
        seen = await site.inside.converse(f"ws://{host}:8080{path}", {"X-Aiokt-Token": site.token})
        assert (seen["size"], seen["client"]) == (300_000, first["client"])


async def test_every_gateway_follows_a_route_and_two_owners_cannot_both_have_one(site):
    host, installation = "api.example.test", site.several_gateways
    await asyncio.to_thread(installation.kt, "install", "-n", site.namespace, "--host", host)
    compute = small().serving(routes=f"{host}/v1")

    def deploy(name):
        return kt.asgi(site.module.app, name=name).to_async(compute, stream_logs=False)

    rivals = [f"r{number}" for number in range(100)]
    rivals = list({site.owners[shard_of(site.namespace, name)]: name for name in rivals}.values())[:2]
    outcomes = await asyncio.gather(*map(deploy, rivals), return_exceptions=True)
    refused = [each for each in outcomes if isinstance(each, BaseException)]
    assert refused and all("is taken by the service" in str(each) for each in refused)
    winner = next((each for each in outcomes if each not in refused), None) or await deploy(rivals[0])

    async def statuses(expected):
        return [reply[0] for reply in await site.from_each("GET", "/v1/a", Host=host)] == [expected] * 3

    await until(partial(statuses, 200))
    for gateway in site.hosts:
        seen = await site.inside.converse(f"ws://{host}:8080/v1", {"X-Aiokt-Token": site.token}, gateway)
        assert seen["size"] == 300_000
    await winner.teardown()
    await until(partial(statuses, 404))


async def test_a_key_has_one_allowance_and_its_maker_is_on_record_at_every_gateway(site):
    paths = [f"/{site.namespace}/{name}/Visitor/echo" for name in (site.first, site.second)]
    paths.append(f"/{site.namespace}/{site.third}/http/")
    limits = {"services": [site.first, site.second, site.third], "rate_limit": "6/h"}
    key = await site.client._operate("tokens.create", {"name": "till", **limits})

    async def status(host, path):
        return (await site.fetch(host, "POST", path, b'{"args": [7]}', token=key))[0]

    async def is_known_to_be_spent(path):
        return await status(site.hosts[0], path) == 429

    assert [await status(host, paths[0]) for host in site.hosts * 3] == [200] * 6 + [429] * 3
    for path in paths[1:]:  # an owner that had not heard of it would let in six more
        assert any([await is_known_to_be_spent(path) for _ in range(6)])
    await site.client._operate("tokens.revoke", {"name": "till"})

    async def is_on_record():
        listed = await asyncio.to_thread(site.several_gateways.kt, "audit", "till", "-n", site.namespace)
        return re.findall(r"tokens\.\w+", listed.stdout) == ["tokens.create", "tokens.revoke"]

    await until(is_on_record)


async def test_concurrency_and_the_queue_are_exact_over_all_gateways(site):
    path = f"/{site.namespace}/{site.second}/Visitor/occupy"
    holders = [asyncio.create_task(site.limited.occupy(600)) for _ in range(2)]
    await status_when(site.second, lambda status: in_flight(status) == 2)
    async with asyncio.timeout(60):
        requests = [
            asyncio.create_task(site.fetch(h, "POST", path, b'{"args": [0.05]}')) for h in site.hosts * 4
        ]
        for _, refused in zip(range(5), asyncio.as_completed(requests), strict=False):
            assert (await refused)[0] in (429, 503)
    assert (await site.client.status(site.second)).queued == 7
    for holder in holders:
        holder.cancel()
    answers = [body for status, body in await asyncio.gather(*requests) if status == 200]
    assert answers == [b"2"] * 7  # the most that ever ran at once


async def test_a_token_works_everywhere_once_made_and_nowhere_once_revoked(site):
    paths = [f"/{site.namespace}/{name}/health" for name in (site.first, site.second, site.third)]

    async def statuses(token):
        return {reply[0] for path in paths for reply in await site.from_each("GET", path, token=token)}

    token = await site.client._operate("tokens.create", {"name": "guest"})
    assert await statuses(token) == {200}
    await site.client._operate("tokens.revoke", {"name": "guest"})
    assert await statuses(token) == {401}


@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
async def test_the_dashboard_shows_and_changes_what_other_gateways_own(site):
    """Of two owners, at least one is not the gateway that the browser reaches."""
    names = {site.owners[shard_of(site.namespace, name)]: name for name in map("toured{}".format, range(50))}
    owners = {name: owner for owner, name in [*site.names.items(), *list(names.items())[:2]]}
    toured = list(names.values())[:2]
    await asyncio.to_thread(tour_through_kt_dashboard, gateways=3, names=toured, owners=owners)


async def test_there_is_one_view_and_prometheus_counts_nothing_twice(site):
    names = sorted([site.first, site.second, site.third])
    assert [status.name for status in await site.client.services()] == names
    for _, body in await site.from_each("POST", f"/_/api/{site.namespace}/services", b"{}"):
        assert [status["name"] for status in json.loads(body)] == names

    def counted(reply):
        return re.findall(r'^aiokt_calls_total\{.*service="(\w+)"', reply[1].decode(), re.MULTILINE)

    assert (
        list(map(counted, await site.from_each("GET", "/metrics", Host="aiokt-gateway:8080"))) == [names] * 3
    )
    assert sorted(map(counted, await site.from_each("GET", "/metrics"))) == [[name] for name in names]

    await site.limited.options(request_id="mine").echo("a line")
    assert [line.text async for line in site.client.logs(site.second, request_id="mine")] == ["a line"]
    with pytest.raises(kt.ServiceNotFound):
        await kt.Cls.from_name_async("absent")


async def test_jobs_run_in_order_and_are_found_from_anywhere(site):
    jobs = [await site.limited.options(job_id=f"job-{n}").echo.spawn(n) for n in range(10)]
    assert [await (await site.client.job(job.id)).result() for job in jobs] == list(range(10))
    listed = await site.client.jobs(site.second)
    assert [job.id for job in listed] == [job.id for job in reversed(jobs)]
    assert sorted(listed, key=lambda job: job.started, reverse=True) == listed


async def test_data_and_batches_pass_between_the_services_of_two_owners(site):
    data = random.Random(0).randbytes(5_000_000)
    stored = await kt.ref_async(data)
    in_pod = await site.inside.size_and_all.options(by_ref=True)(stored)
    assert await site.limited.size_and_all(in_pod) == [2, [len(data), data]]
    assert await in_pod.get_async() == [len(data), data]
    batch = await site.limited.size.spawn_map([in_pod, stored, "abc"], name="across")
    await in_pod.delete_async()
    assert [size async for size in (await site.client.batch("across")).results()] == [2, len(data), 3]
    await batch.delete()


async def test_a_backup_is_whole_and_its_restore_changes_nothing(site, tmp_path):
    await (await site.limited.options(job_id="saved").echo.spawn(1)).result()
    file, kt_command = str(tmp_path / "backup.zip"), site.several_gateways.kt
    await asyncio.to_thread(kt_command, "backup", file)
    await site.client.teardown(site.second)
    await asyncio.to_thread(kt_command, "restore", file)
    assert await site.limited.echo("back") == "back"
    assert await (await site.client.job("saved")).result() == 1


async def test_a_client_of_the_first_release_reaches_every_service(site, tmp_path):
    with copy_of(informant) as module:
        async with LastRelease(tmp_path).client(Path(module.__file__).parent) as earlier:
            for name in site.first, site.second:
                assert await earlier(f"await (await service({name!r})).echo.map('abc')") == list("abc")
                assert await earlier(f"await (await (await service({name!r})).echo.spawn(1)).result()") == 1
            assert await earlier("len(await kt.AsyncClient().services())") == 3


async def test_a_handle_that_knows_nothing_of_shards_finds_its_owner(site):
    async with kt.AsyncClient() as client:
        handle = await kt.Cls.from_name_async(site.second, client=client)
        await client.aclose()
        client._shards = 1  # as in a process that has unpickled it
        assert await handle.echo.map(range(20)) == list(range(20))
        assert not (await client._session()).limiters


async def works(need):
    with contextlib.suppress(kt.Error):
        await need()
        return True


async def refusals_during_outages(stage):
    """What needs the missing part is refused with its name, and works again afterwards."""
    client, subject = stage.client, stage.subject
    for server, name, need in [
        ("database", "PostgreSQL", lambda: subject.holdings.spawn()),
        ("bucket", "the bucket", lambda: client._upload({hashlib.sha256(b"new").hexdigest(): b"new"})),
        ("api", "API server", lambda: client._operate("tokens.create", {"name": "late"})),
    ]:
        async with stage.without(server, "refuse"):
            with pytest.raises(kt.Error, match=name):
                await need()
            assert await subject.holdings()
        await until(partial(works, need))


@pytest.mark.timeout(0)  # every wait has its own limit
async def test_nothing_is_lost_or_run_twice(several_gateways, request):
    faults, calls = request.config.getoption("--faults"), request.config.getoption("--calls")
    chance = random.Random(request.config.getoption("--fault-seed"))
    async with SeveralStage(chance, several_gateways) as stage, await http_client(stage.subject) as http:
        await stage.deploy_gang()
        workload = SeveralWorkload(stage, http, random.Random(chance.random()))
        first, deadly, harmless = stage.one_of_each, ["kill_worker"], []
        if faults is not None:
            first, deadly = ("upgrade", *first), shuffled(stage.deadly, faults // 25, chance)
            harmless = shuffled(stage.harmless, faults - len(first) - len(deadly), chance)
            stage.outage, workload.has_stored_work = 60.0, True
        await suffer(stage, workload, first, 0, workload.show_longest_waits)
        await refusals_during_outages(stage)
        stage.outage, workload.has_bulk = 2.0, bool(calls)
        await suffer(stage, workload, harmless, calls)
        assert not workload.errors, workload.first_error
        await suffer(stage, workload, deadly, 0)
        await workload.audit()

    count = len([*first, *harmless, *deadly])
    print(f"{count} faults, {workload.ended.total():,} calls: {dict(workload.ended)}")
    print(f"errors from killed workers and pods: {dict(workload.errors)}")
    print(f"HTTP requests that failed with a lost gateway: {dict(workload.failed_requests)}")
    print(f"job operations refused without PostgreSQL: {workload.refusals}")
