"""Whether a deploy with `keep_state` goes to a gang's running workers."""

from dataclasses import replace
from types import SimpleNamespace

from aiokt.wire.schema.loading import PodState
from aiokt.wire.schema.spec import Distribution
from aiokt_gateway.control.fleet import Fleet
from aiokt_gateway.control.gang.membership import GangMembership
from aiokt_gateway.control.pending_deploy import PendingDeploy
from aiokt_gateway.control.records import Record
from support.groups import group


def test_a_gang_is_judged_only_once_all_its_pods_have_answered():
    spec = replace(group().spec, distribution=Distribution("spmd", 2), keep_state=True)
    serving = Record.new(ephemeral=False).with_candidate("model", spec, None).revisions[-1]
    state = PodState(active=f"{serving.uid}/known", edited=False)
    pod = SimpleNamespace(state=state, info=SimpleNamespace(group=serving.group))
    service = SimpleNamespace(replicas={"pod": pod}, log_buffer=SimpleNamespace(event=print))
    membership = GangMembership()
    fleet = Fleet(
        service,
        SimpleNamespace(memberships={serving.group: membership}),
        None,
        None,
        None,
        has_spot_nodes=False,
    )
    fleet._pending = PendingDeploy(serving, 2)

    assert fleet._keeps_state(serving, serving)
    membership.members, membership.digest = [pod, pod], "known"
    assert fleet._keeps_state(serving, serving)
    membership.digest = "another"
    assert not fleet._keeps_state(serving, serving)
