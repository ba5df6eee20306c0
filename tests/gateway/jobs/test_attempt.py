"""A job's attempt, in a gateway that runs in this process."""

import pytest

from aiokt.wire.codecs import encode
from aiokt.wire.host.home import LocalHome
from aiokt.wire.schema.spec import Code, ServiceSpec, Target
from aiokt_gateway.jobs.attempt import JobAttempt
from aiokt_gateway.service_key import ServiceKey
from aiokt_gateway.store.jobs import JobSettings
from support.gateway_here import gateway_here

pytestmark = pytest.mark.anyio

KEY = ServiceKey("default", "counter")
SPEC = ServiceSpec(Code(Target("cls", "Counter", module="collections", qualname="Counter")))


@pytest.fixture
async def gateway(tmp_path):
    home = LocalHome(tmp_path)
    async with gateway_here(home) as gateway:
        yield gateway


async def test_a_job_whose_attempt_crashes_fails_and_frees_its_place(gateway, monkeypatch):
    async def crash(_):
        raise RuntimeError("a fault of the gateway")

    monkeypatch.setattr(JobAttempt, "_watch", crash)
    service, pending, _ = await gateway.controller.deploy(KEY, SPEC, None)
    await pending.done.wait()
    await gateway.jobs.spawn(KEY, "job", "total", JobSettings(), encode([[], {}], "msgpack", inline=True))
    while (job := await gateway.jobs.store.get(KEY.namespace, "job")).state in ("queued", "running"):
        await service.changed.wait()
    assert job.state == "failed"
    (replica,) = service.replicas.values()
    await service.until(lambda: not (replica.destination.jobs or replica.destination.in_flight))
