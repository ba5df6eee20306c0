"""Time that the cluster's queue holds a pod back counts against no limit."""

import time
from dataclasses import replace
from types import SimpleNamespace

import pytest

from aiokt.wire.errors import QueueUnschedulableError, ServiceTimeoutError
from aiokt.wire.schema.spec import Code, Distribution, ServiceSpec, Target
from aiokt_gateway.backends.base import ReplicaInfo
from aiokt_gateway.control.connection import PodGreeting
from aiokt_gateway.control.gang.membership import GangMembership
from aiokt_gateway.control.pending_deploy import PendingDeploy
from aiokt_gateway.control.records import Revision
from aiokt_gateway.control.replica import Replica
from aiokt_gateway.service_key import ServiceKey

pytestmark = pytest.mark.anyio


async def test_a_launch_and_a_quorum_are_timed_from_the_end_of_the_wait(monkeypatch):
    info = ReplicaInfo(ServiceKey("team", "model"), "g", "g-0", "1")
    queued = replace(info, queued=True, waiting=QueueUnschedulableError("waiting in queue"))
    log = SimpleNamespace(output=None)
    replica = Replica(queued, PodGreeting("c", 1, 1, 1, print), set(), log, None, lambda _: None)
    spec = ServiceSpec(Code(Target("fn", "f")), launch_timeout=10)
    deploy, gang, now = PendingDeploy(Revision(1, "u", "g", spec, 0), 1), GangMembership(), time.monotonic()

    def after(seconds):
        monkeypatch.setattr(
            "aiokt_gateway.control.replica.time", SimpleNamespace(monotonic=lambda: now + seconds)
        )
        gang.update(Distribution("spmd", 2), [replica], now + seconds)
        return deploy.verdict("u", [replica], now + seconds)

    assert after(1000) is None and gang.short_since is None
    replica.update(info)
    assert after(1009) is None and gang.short_since == now + 1009
    assert isinstance(after(1011), ServiceTimeoutError)
