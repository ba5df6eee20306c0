"""What a deployer is told while a deploy waits."""

from aiokt_gateway.control.pending_deploy import PendingDeploy
from aiokt_gateway.control.records import Record
from support.groups import group


def test_each_reason_for_waiting_is_told_once_however_the_pods_take_turns():
    record = Record.new(ephemeral=False).with_candidate("model", group().spec, None)
    pending = PendingDeploy(record.revisions[-1], 2)
    moments = [[], [], ["a placed", "b placed"], ["a pulling", "b placed"], ["b placed"], [], ["b pulling"]]
    told = [news for causes in moments if (news := pending.news(causes))]
    assert told == ["waiting for pods", "a placed; b placed", "a pulling", "b pulling"]
