"""Blocked loops and failed checks, as callers and the status see them."""

import pytest

import aiokt as kt
from aiokt.wire.transport.sessions import HEARTBEAT, SILENCE_TIMEOUT
from support.ledger import status_when
from support.mischief import Checked, Fragile

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("backend")]


def with_cause(text):
    return lambda status: any(text in (replica.cause or "") for replica in status.replicas)


async def test_traffic_avoids_a_blocked_replica_which_is_not_restarted():
    remote = await kt.cls(Fragile).to_async(kt.Compute(cpus="10m", replicas=2).serving(balance="round_robin"))
    pids = dict([await remote.who() for _ in range(2)])
    async with remote.block(SILENCE_TIMEOUT + HEARTBEAT) as call:
        blocked = await anext(call)
        status = await status_when(remote.service_name, with_cause("blocking its event loop"))
        assert {replica.name for replica in status.replicas if replica.state == "unhealthy"} == {blocked}
        assert {(await remote.who())[0] for _ in range(10)} == pids.keys() - {blocked}
        assert await anext(call) == pids[blocked]
    await status_when(remote.service_name, lambda status: status.state == "ready")
    assert dict([await remote.who() for _ in range(2)]) == pids


async def test_a_failed_check_names_its_cause_and_calls_wait_for_recovery():
    remote = await kt.cls(Checked).to_async(kt.Compute(cpus="10m"))
    before = await remote.who()
    await remote.fall_sick()
    await status_when(remote.service_name, with_cause("ConnectionError: the database is gone"))
    assert await remote.who() == before
