"""What a deployer is told while a deploy waits, and how long it may."""

import time

from aiokt.wire.errors import ServiceTimeoutError
from aiokt.wire.schema.loading import PodState
from aiokt_gateway.backends.base import ReplicaInfo
from aiokt_gateway.control.pending_deploy import PendingDeploy
from aiokt_gateway.control.records import Record
from support.groups import group


def test_each_reason_for_waiting_is_told_once_however_the_pods_take_turns():
    record = Record.new(ephemeral=False).with_candidate("model", group().spec, None)
    pending = PendingDeploy(record.revisions[-1], 2)
    moments = [[], [], ["a placed", "b placed"], ["a pulling", "b placed"], ["b placed"], [], ["b pulling"]]
    told = [news for causes in moments if (news := pending.news(causes))]
    assert told == ["waiting for pods", "a placed; b placed", "a pulling", "b pulling"]


def test_the_time_limit_starts_again_with_each_further_ready_replica():
    revision = Record.new(ephemeral=False).with_candidate("model", group().spec, None).revisions[-1]
    pending, start = PendingDeploy(revision, 3), time.monotonic()
    info = ReplicaInfo(group().service, revision.group, "pod", "1")

    class Ready:
        name, cause, healthy, leaving, excused_at = "pod", None, True, False, 0.0

        def __init__(self):
            self.info, self.failures, self.state = info, {}, PodState(active="key")

    def verdict(timeouts, ready):
        now = start + timeouts * revision.spec.launch_timeout
        return pending.verdict("key", [Ready() for _ in range(ready)], now)

    assert [verdict(0.9, 1), verdict(1.8, 2), verdict(2, 1), verdict(2.7, 2)] == [None] * 4
    assert isinstance(verdict(2.9, 2), ServiceTimeoutError)
