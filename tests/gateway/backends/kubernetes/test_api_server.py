"""What the backend asks of a real API server, and how it bears one that is silent or overloaded."""

import asyncio
import contextlib
from urllib.parse import urlsplit

import pytest

from aiokt.wire.schema import cluster as names
from aiokt_gateway.backends.kubernetes import watch
from aiokt_gateway.backends.kubernetes.api import ATTEMPTS, KubernetesApi
from aiokt_gateway.backends.kubernetes.objects import path
from support import bare_backend
from support.bare_backend import NOWHERE, guarded, issue_token, launched, running
from support.gateway_tasks import owned_tasks
from support.kube import delete_pod, existing, until

pytestmark = [pytest.mark.anyio, pytest.mark.cluster]
site = bare_backend.site


async def test_a_pod_deleted_while_the_watch_is_expired_is_reported(site, tmp_path):
    api, away, back = KubernetesApi.in_cluster(site.home), asyncio.Event(), asyncio.Event()
    real_watch = api.watch

    async def expired_watch(place, seconds, **query):
        """Stays away, then comes back with the oldest version there is."""
        api.watch = real_watch
        away.set()
        await back.wait()
        async with contextlib.aclosing(
            real_watch(place, seconds, **query | {"resourceVersion": "1"})
        ) as events:
            answer = await anext(events)
        # A cluster that is only minutes old has dropped no version yet.
        yield answer if answer["type"] == "ERROR" else {"type": "ERROR", "object": {"code": 410}}

    async with running(site, tmp_path, api) as backend:
        _, [name] = await launched(backend, site, "missed", 1, **NOWHERE)
        api.watch = expired_watch
        await backend._namespaces[site.namespace].replicas.pods.refresh()
        await away.wait()
        delete_pod(site, name)
        assert name in backend.witness.replicas
        back.set()
        await until(lambda: name in backend.witness.removed)


async def test_a_silent_watch_is_given_up(site, monkeypatch):
    monkeypatch.setattr(watch, "WATCH_SECONDS", 2)
    server, pipes = urlsplit(site.api.context.server), []

    async def pipe(reader, writer):
        while data := await reader.read(65536):
            writer.write(data)

    async def relay(reader, writer):
        upstream = await asyncio.open_connection(server.hostname, server.port or 443)
        pipes.append((asyncio.create_task(pipe(reader, upstream[1])), upstream[1]))
        pipes.append((asyncio.create_task(pipe(upstream[0], writer)), writer))

    async with await asyncio.start_server(relay, "127.0.0.1", 0) as listener, owned_tasks() as tasks:
        monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
        monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(listener.sockets[0].getsockname()[1]))
        api = KubernetesApi.in_cluster(site.home)
        mirror = watch.Mirror(api, tasks, path("secrets", site.namespace), lambda before, after: None)
        try:
            await mirror.started()
            with existing(site.api, "Secret", site.namespace, "heard"):
                await until(lambda: "heard" in mirror.items)
                for task, _ in pipes:
                    task.cancel()  # The sockets stay open.
            await until(lambda: "heard" not in mirror.items)
        finally:
            await mirror.aclose()
            await api.aclose()
            for task, writer in pipes:
                task.cancel()
                writer.close()


async def test_a_rewritten_token_file_is_read_once_for_many_requests(site, tmp_path, monkeypatch):
    (tmp_path / "ca.crt").write_text((site.home / "ca.crt").read_text())
    (tmp_path / "token").write_text("expired")
    api, reloads = KubernetesApi.in_cluster(tmp_path), []
    reload = api._reload
    monkeypatch.setattr(api, "_reload", lambda: reloads.append(reload()))
    (tmp_path / "token").write_text(issue_token(site) + "\n")
    answers = await asyncio.gather(*(api.get(path("secrets", site.namespace, "absent")) for _ in range(100)))
    await api.aclose()
    assert (answers, len(reloads)) == ([None] * 100, 1)


@contextlib.contextmanager
def jailed(site):
    """The gateway's account, in a priority level that turns away all but one request at a time."""
    name, root = site.install_namespace, "/apis/flowcontrol.apiserver.k8s.io/v1"
    limits = {"nominalConcurrencyShares": 0, "borrowingLimitPercent": 0, "limitResponse": {"type": "Reject"}}
    account = {"kind": "ServiceAccount", "serviceAccount": {"name": names.GATEWAY_NAME, "namespace": name}}
    everything = {"verbs": ["*"], "apiGroups": ["*"], "resources": ["*"], "namespaces": ["*"]}
    specs = {
        "prioritylevelconfigurations": {"type": "Limited", "limited": limits},
        "flowschemas": {
            "priorityLevelConfiguration": {"name": name},
            "matchingPrecedence": 100,
            "rules": [{"subjects": [account], "resourceRules": [everything]}],
        },
    }
    with contextlib.ExitStack() as stack:
        for kind, spec in specs.items():
            site.api.request("POST", f"{root}/{kind}", {"metadata": {"name": name}, "spec": spec})
            stack.callback(site.api.delete, f"{root}/{kind}/{name}")
        yield


def recording(site):
    """An API client, and the method, path, status and Retry-After of each request that it sends."""
    api, requests = KubernetesApi.in_cluster(site.home), []
    send = api._send_once

    async def send_once(method, place, query, *rest):
        response = await send(method, place, query, *rest)
        kind = "WATCH" if "watch" in query else method
        requests.append((kind, place, response.status, response.headers.get("Retry-After")))
        return response

    api._send_once = send_once
    return api, requests


async def test_a_request_outlasts_more_429s_than_it_would_other_failures(site):
    (api, requests), released = recording(site), asyncio.Event()

    def refusals():
        return [request for request in requests if request[2] == 429]

    async def endless_body():
        yield b"{"
        await released.wait()

    async def hold_the_only_seat():
        url, headers = (
            api._server + path("secrets", site.namespace),
            {"Authorization": f"Bearer {api._token}", "Content-Type": "application/json"},
        )
        async with await api._session.post(url, data=endless_body(), headers=headers):
            pass

    async def ask_until_refused():
        while not refusals():  # the rule takes a moment to apply
            tasks.create_task(hold_the_only_seat())
            assert await api.get(path("secrets", site.namespace, "absent")) is None
            await asyncio.sleep(0.1)

    async with contextlib.aclosing(api), asyncio.TaskGroup() as tasks:
        with jailed(site):
            tasks.create_task(ask_until_refused())
            await until(lambda: len(refusals()) >= ATTEMPTS, seconds=40)
        released.set()
    assert requests[-1][2] == 404 and all(retry_after for *_, retry_after in refusals())


async def test_a_restart_makes_the_same_requests_however_many_services_there_are(site, tmp_path):
    made = []

    async def requests_of_a_restart():
        api, requests = recording(site)
        async with running(site, tmp_path, api) as backend:
            for each in made:
                await backend.delete_group(each.service, f"{each.service.name}-retired0")
                await backend.ensure_group(each, 2)
        return sorted(place for kind, place, *_ in requests if kind != "WATCH")

    counts = []
    for count in 1, 4:
        async with running(site, tmp_path) as backend:
            for number in range(len(made), count):
                made.append((await launched(backend, site, f"many-{number}", 2, **NOWHERE))[0])
                await guarded(site, f"many-{number}")
                await until(lambda: backend.cluster_url(made[-1].service))
        counts.append(await requests_of_a_restart())
    assert counts[0] == counts[1] and len(counts[0]) == 9
