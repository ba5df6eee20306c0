"""What a gateway says of services that it does not have yet, or any more."""

import asyncio

import pytest

from aiokt._client.connection.local import stop_gateway
from aiokt.wire.codecs import dataclass_codec
from aiokt.wire.errors import GatewayUnavailable
from aiokt.wire.host.home import LocalHome
from aiokt.wire.schema.spec import Code, ServiceSpec, Target
from aiokt_gateway.control.loader import service_token
from aiokt_gateway.routes.auth import Principal
from aiokt_gateway.routes.operations.context import OperationContext
from aiokt_gateway.routes.operations.performing import perform
from support.gateway_here import gateway_here
from support.kube import until

pytestmark = pytest.mark.anyio


@pytest.fixture
def home(tmp_path):
    yield LocalHome(tmp_path)
    (tmp_path / "local" / "gateway.json").unlink(missing_ok=True)  # it names this process
    stop_gateway(tmp_path)


def context_at(gateway):
    return OperationContext.of(gateway.state, Principal("tester", "team", "deploy", ""), "team")


async def test_a_namespace_whose_records_cannot_be_read_is_not_taken_for_an_empty_one(home):
    (in_the_way := home.services / "team" / "counter").mkdir(parents=True)
    async with gateway_here(home) as gateway:
        context = context_at(gateway)
        for name, arguments in ("services", {}), ("volumes.delete", {"name": "data"}):
            with pytest.raises(GatewayUnavailable, match="cannot read the namespace 'team'"):
                await perform(context, name, arguments)
        with pytest.raises(GatewayUnavailable, match="cannot read the namespace 'team'"):
            await gateway.state.auth.authenticate(service_token("counter", "credential"), "team")
        in_the_way.rmdir()
        await until(lambda: gateway.controller.has_read("team"))
        assert await perform(context, "services", {}) == []


async def test_a_deploy_that_is_left_to_the_next_owner_is_not_said_to_have_failed(home, monkeypatch):
    saving, is_given_up = asyncio.Event(), asyncio.Event()

    async def save_too_late(*_):
        saving.set()
        await is_given_up.wait()
        raise GatewayUnavailable("this gateway no longer looks after it")

    async def deploy():
        spec = ServiceSpec(Code(Target("cls", "Counter", module="collections", qualname="Counter")))
        try:
            async for _ in perform(context, "deploy", {"name": "c", "spec": dataclass_codec.dump(spec)}):
                pass
        finally:
            is_given_up.set()

    async with gateway_here(home) as gateway:
        monkeypatch.setattr(gateway.backend, "save_record", save_too_late)
        context = context_at(gateway)
        deploying = asyncio.create_task(deploy())
        await saving.wait()
        service = context.service("c")
        await gateway.give_up(gateway.controller.shards[0])()
        with pytest.raises(GatewayUnavailable):
            await deploying
        assert [event.text for event in service.log_buffer.events] == ["deploying revision 1"]


async def test_a_shard_stays_while_its_next_owner_could_not_read_the_records(home, monkeypatch):
    async def silence():
        return False

    async with gateway_here(home) as gateway:
        shard = gateway.controller.shards[0]
        assert await gateway.settle(shard, lambda: None)
        monkeypatch.setattr(gateway.backend, "answers", silence)
        assert not await gateway.settle(shard, lambda: None)
        gateway.state.draining = True
        assert await gateway.settle(shard, lambda: None)
