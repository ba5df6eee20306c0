"""Which running jobs a deploy has no room for. Plain state, with no pods."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from aiokt.wire.errors import ResourceNotAvailableError, ServiceTimeoutError
from aiokt.wire.schema.spec import Code, PodSpec, ServiceSpec, Serving, Target
from aiokt.wire.schema.status import Usage
from aiokt_gateway.control.endangered_jobs import EndangeredJobs, naming
from aiokt_gateway.control.records import Record

PLAIN = ServiceSpec(Code(Target("fn", "train", module="train")))
ON_GPU = replace(PLAIN, pod=PodSpec(gpus=1))
OTHER_PODS = replace(PLAIN, pod=PodSpec(cpus="2"))


def edited(spec):
    return replace(spec, code=replace(spec.code, manifest="0" * 64))


class Pod:
    def __init__(self, name, revision, *, jobs=(), waiting=None, draining=False, usage=None, earlier=False):
        self.name, self.revision_uid, self.state = name, revision.uid, True
        self.usage, self.is_earlier_release = usage, earlier
        self.info = SimpleNamespace(spot=False, group=revision.group, waiting=waiting)
        self.destination = SimpleNamespace(jobs={job: job for job in jobs}, draining=draining)


def deploying(old, new, *, waiting=None, **old_pod):
    record = Record("", 0).with_candidate("train", old, None).promoted(None, 1)
    record = record.with_candidate("train", new, None)
    serving, candidate = record.current()
    pods = {
        "old": Pod("old", serving, jobs=["long"], **old_pod),
        "new": Pod("new", candidate, jobs=[] if waiting else ["fresh"], waiting=waiting),
    }
    return EndangeredJobs(SimpleNamespace(record=record, serving=serving, replicas=pods))


NO_NODE = ResourceNotAvailableError("No node can hold it")


@pytest.mark.parametrize(
    ("old", "new", "pods", "reason"),
    [
        (PLAIN, edited(PLAIN), {}, None),
        (PLAIN, edited(PLAIN), {"usage": Usage(memory=5, memory_limit=10)}, None),
        (PLAIN, edited(PLAIN), {"usage": Usage(memory=6, memory_limit=10)}, "cannot hold"),
        (PLAIN, edited(PLAIN), {"earlier": True}, "earlier aiokt"),
        (ON_GPU, edited(ON_GPU), {}, "cannot hold"),
        (ON_GPU, ON_GPU, {}, None),
        (ON_GPU, OTHER_PODS, {"draining": True}, None),
        (PLAIN, replace(OTHER_PODS, serving=Serving(update="recreate")), {}, "recreate"),
        (PLAIN, replace(PLAIN, serving=Serving(update="recreate")), {}, None),
        (PLAIN, OTHER_PODS, {"waiting": NO_NODE}, None),
        (PLAIN, OTHER_PODS, {"waiting": NO_NODE, "draining": True}, "waits for the room"),
        (PLAIN, OTHER_PODS, {"waiting": ServiceTimeoutError("pulling"), "draining": True}, None),
    ],
)
def test_a_job_is_endangered_only_where_both_do_not_fit(old, new, pods, reason):
    found = deploying(old, new, **pods).review(now=0)
    assert found.keys() == ({"long"} if reason else set())
    assert all(reason in each for each in found.values())


def test_its_time_counts_from_the_first_warning_and_a_replica_that_goes_anyway_keeps_it():
    endangered = deploying(ON_GPU, edited(ON_GPU))
    endangered.review(now=5), endangered.review(now=9)
    assert list(endangered.since.values()) == [5]
    endangered.surplus = {"old"}
    assert (endangered.review(now=10), endangered.since) == ({}, {})


def test_a_long_list_of_jobs_is_cut():
    assert naming({"a"}) == "job a"
    assert naming({f"{number:02}" for number in range(25)}).endswith("18, 19 and 5 more")
