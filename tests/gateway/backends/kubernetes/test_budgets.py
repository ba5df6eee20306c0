"""Disruption budgets that go missing, or that the gateway could not make at first."""

import asyncio
import contextlib
import itertools

import pytest

from aiokt.wire.errors import AuthError
from aiokt_gateway.backends.kubernetes.budgets import Budgets
from support.gateway_tasks import owned_tasks
from support.groups import group

pytestmark = pytest.mark.anyio
GROUP = group()


class Api:
    """Holds one budget. Its watch is silent, so changes are found by a list."""

    def __init__(self, *, allowed):
        self.allowed, self.held, self.uids = allowed, [], itertools.count()

    async def listing(self, place, **selectors):
        if not self.allowed:
            raise AuthError("forbidden")
        return {"metadata": {"resourceVersion": "1"}, "items": self.held}

    async def watch(self, *args, **query):
        yield await asyncio.Future()

    async def apply(self, place, item):
        self.held = [item | {"metadata": item["metadata"] | {"uid": next(self.uids), "resourceVersion": "1"}}]
        return self.held[0]

    async def delete(self, place):
        self.held = []


@contextlib.asynccontextmanager
async def watching(api):
    amiss = []
    async with owned_tasks() as tasks:
        budgets = Budgets(api, tasks, "team", lambda name, what: amiss.append(name))
        async with contextlib.aclosing(budgets):
            await budgets.started()
            yield budgets, amiss


async def test_a_budget_is_asked_for_once_the_right_is_granted():
    async with watching(api := Api(allowed=False)) as (budgets, amiss):
        budgets.keep("single", 0)
        await budgets.set(GROUP, 1, [])
        api.allowed = True
        await budgets.refresh()
        await budgets.refresh()
        assert (amiss, api.held) == ([GROUP.name], [])
        await budgets.set(GROUP, 1, [])
        assert api.held[0]["spec"]["minAvailable"] == 1


async def test_only_a_budget_that_another_deleted_is_missed():
    async with watching(api := Api(allowed=True)) as (budgets, amiss):
        for least in 1, 0, 1:
            await budgets.set(GROUP, least, [])
            await budgets.refresh()
        assert not amiss
    async with watching(api) as (budgets, amiss):  # the next gateway
        budgets.keep(GROUP.name, 1)
        api.held = []
        await budgets.refresh()
        assert amiss == [GROUP.name] and not budgets.is_at(GROUP.name, 1)
