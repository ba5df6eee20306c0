import pytest

from aiokt.wire.errors import Overloaded
from aiokt_gateway.routes.replies import BodyBudget, read_body

pytestmark = pytest.mark.anyio

MIB = 1024**2


def sending(size):
    async def receive():
        return {"type": "http.request", "body": bytes(size)}

    return receive


async def post(budget, size):
    with budget.charging(sending(size)) as receive:
        return len(await read_body({"headers": []}, receive, 10 * MIB))


async def test_large_bodies_share_one_budget_and_small_ones_always_pass():
    budget = BodyBudget(3 * MIB)
    with budget.charging(sending(3 * MIB)) as waiting:
        await waiting()
        with pytest.raises(Overloaded, match="3 MiB of HTTP bodies"):
            await post(budget, MIB)
        assert await post(budget, 100) == 100
    assert await post(budget, 3 * MIB) == 3 * MIB
