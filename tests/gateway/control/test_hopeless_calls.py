"""Calls to a service whose replicas cannot come, with a gateway in this process."""

import asyncio
import errno
import os

import pytest

from aiokt._client.connection.local import stop_gateway
from aiokt.wire.calls.operations import operate
from aiokt.wire.calls.request import Failed, Request
from aiokt.wire.codecs import encode_call
from aiokt.wire.errors import ResourceNotAvailableError, ServiceTimeoutError, TransientError
from aiokt.wire.host.home import LocalHome
from aiokt.wire.protocol.endpoints import Caller, join
from aiokt.wire.schema.spec import Code, ServiceSpec, Target
from aiokt_gateway.backends.local.pods import LocalPod
from aiokt_gateway.control import hopeless_calls
from aiokt_gateway.routes.auth import Principal
from aiokt_gateway.routes.ingress import CallIngress
from aiokt_gateway.routes.operations.context import OperationContext
from aiokt_gateway.service_key import ServiceKey
from support.gateway_here import gateway_here

pytestmark = pytest.mark.anyio

KEY = ServiceKey("default", "counter")
FULL = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.fixture
async def gateway(tmp_path, monkeypatch):
    """With one service, at zero."""
    monkeypatch.setattr(hopeless_calls, "_REFUSAL_GRACE", 0.1)
    monkeypatch.setattr(hopeless_calls, "_FAILURE_GRACE", 0.1)
    home = LocalHome(tmp_path)
    async with gateway_here(home) as gateway:
        spec = ServiceSpec(Code(Target("cls", "Counter", module="collections", qualname="Counter")))
        service, pending, _ = await gateway.controller.deploy(KEY, spec, None)
        await pending.done.wait()
        service.scale(0, "a test")
        await service.until(lambda: service.saved and not service.replicas)
        yield gateway
    (home.root / "gateway.json").unlink()  # it names this process
    stop_gateway(tmp_path)


def caller_of(gateway):
    caller, principal = Caller(), Principal("test", "default", "deploy", "")
    join(
        caller,
        CallIngress(
            OperationContext.of(gateway.state, principal, "default", gateway.controller.shards[0])
        ).callee,
    )
    return caller


async def wake(gateway):
    gateway.controller.get(KEY).scale(1, "a call came")
    request = Request(caller_of(gateway), asyncio.get_running_loop().create_future())
    request.start("counter", "total", "", {}, encode_call((), {}, "msgpack"))
    try:
        await request.answer
    except Failed as failed:
        failed.reraise()


def raising(error):
    def refuse(*_):
        raise error

    return refuse


@pytest.mark.parametrize("part", ["save_record", "ensure_group", "_spawn"])
async def test_a_call_is_told_why_no_replica_can_come_until_one_can(gateway, monkeypatch, part):
    async def refuse(*_):
        raise FULL

    with monkeypatch.context() as full:
        if part == "_spawn":
            full.setattr(LocalPod, part, raising(FULL))
        else:
            full.setattr(gateway.backend, part, refuse)
        with pytest.raises(ServiceTimeoutError, match=r"(?s)cannot get one.*No space left"):
            await wake(gateway)
    service = gateway.controller.get(KEY)
    await service.until(lambda: service.router.destinations)
    await wake(gateway)


async def test_a_quota_that_refuses_the_pods_fails_calls_and_scaling(gateway, monkeypatch):
    async def accept_and_make_no_pods(group, size, remove):
        error = ResourceNotAvailableError("exceeded quota")
        refused = gateway.backend._observer.group_refused
        asyncio.get_running_loop().call_soon(refused, KEY, group.name, error)

    monkeypatch.setattr(gateway.backend, "ensure_group", accept_and_make_no_pods)
    with pytest.raises(ServiceTimeoutError, match=r"cannot get one.*exceeded quota"):
        await wake(gateway)
    with pytest.raises(ServiceTimeoutError, match=r"not reached 2.*exceeded quota"):
        await operate(caller_of(gateway), "scale", {"name": "counter", "replicas": 2})


async def test_a_call_waits_out_an_outage_of_the_backend(gateway, monkeypatch):
    save, failures = gateway.backend.save_record, [TransientError("it does not answer")] * 4

    async def save_at_last(*arguments):
        if failures:
            raise failures.pop()
        await save(*arguments)

    monkeypatch.setattr(gateway.backend, "save_record", save_at_last)
    await wake(gateway)
    assert not failures
