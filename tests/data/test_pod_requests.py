"""No failure at the gateway leaves a pod waiting, ends it, or throws its work away."""

import asyncio
from types import SimpleNamespace

import pytest

import aiokt as kt
from aiokt_gateway.routes import pod_requests
from aiokt_gateway.settings import GatewaySettings
from aiokt_pod.data import objects, serving

pytestmark = pytest.mark.anyio


@pytest.fixture
async def data(tmp_path):
    yield (data := serving.PodData(SimpleNamespace(directory=tmp_path, name="pod"), "grant"))
    await data.aclose()


async def test_an_unforeseen_failure_is_an_answer_too(data, monkeypatch, tmp_path):
    async def fail(*_):
        raise KeyError("unforeseen")

    monkeypatch.setattr(pod_requests._PodRequest, "perform", fail)
    monkeypatch.setattr(pod_requests.OperationContext, "of", lambda *_: None)
    monkeypatch.setattr(pod_requests, "service_token", lambda *_: "")
    service = SimpleNamespace(
        key=SimpleNamespace(name="s", namespace="ns"), record=SimpleNamespace(credential="")
    )
    replica = SimpleNamespace(operate=lambda name, arguments: data.operations[name](**arguments))
    notes = asyncio.Queue()
    data.gateway.attach(SimpleNamespace(note=lambda _, request: notes.put_nowait(request)), 60)
    asking = asyncio.ensure_future(data.gateway.ask("data.open", {}))
    gateway = SimpleNamespace(settings=GatewaySettings(tmp_path))
    await pod_requests.PodRequests(gateway)._answer(service, replica, *await notes.get())
    with pytest.raises(KeyError, match="unforeseen"):
        await asking


async def test_confirming_goes_on_after_a_failure(data, monkeypatch):
    outcomes = [asyncio.CancelledError(), OSError("too many open files")]

    async def review(_):
        raise outcomes.pop()

    monkeypatch.setattr(objects, "_CONFIRM_EVERY", 0)
    monkeypatch.setattr(data.objects, "review", review)
    with pytest.raises(asyncio.CancelledError):
        await data.objects.keep_confirming()


async def test_a_job_s_result_is_offered_again_if_the_gateway_could_not_take_it(data, monkeypatch):
    asked = []

    async def ask(name, arguments):
        asked.append(arguments["id"])
        if len(asked) == 1:
            raise kt.DataLost("the gateway cannot reach the pod")

    monkeypatch.setattr(serving, "backoff", lambda *_: 0)
    monkeypatch.setattr(data.gateway, "ask", ask)
    id, size = await data.store_result(b"result", "msgpack", "attempt")
    assert asked == [id, id] and size == 6
