"""How many threads numeric libraries are told to use."""

import os

import pytest

from aiokt._code import host
from aiokt.wire.schema.loading import Load
from aiokt.wire.schema.spec import Code, Distribution, PodSpec, ServiceSpec, Target
from aiokt_pod.supervisor.thread_counts import thread_counts


def counts(cpus, processes=1, env=(), **spec):
    spec = ServiceSpec(Code(Target("fn", "f")), PodSpec(cpus=cpus), **spec)
    return thread_counts(Load("key", 1, spec, processes=({},) * processes), dict(env))


@pytest.mark.parametrize(
    ("cpus", "processes", "expected"),
    [(None, 1, None), ("10m", 1, "1"), ("2500m", 1, "2"), ("8", 4, "2"), ("2", 4, "1"), ("100", 1, "16")],
)
def test_each_worker_gets_its_share_of_the_cores(monkeypatch, cpus, processes, expected):
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    assert counts(cpus, processes).get("OMP_NUM_THREADS") == expected


def test_the_users_choice_and_rays_stand():
    assert "OMP_NUM_THREADS" not in counts("1", env={"OMP_NUM_THREADS": "7"})
    assert counts("1", distribution=Distribution("ray", 2)) == {}


def test_a_service_passes_on_only_the_users_choice_to_one_that_it_deploys(monkeypatch):
    own = {"RAYON_NUM_THREADS": "7"}
    for name, value in (own | counts("1", env=own)).items():
        monkeypatch.setenv(name, value)
    env = host(None).env
    assert "OMP_NUM_THREADS" not in env and env["RAYON_NUM_THREADS"] == "7"


@pytest.mark.parametrize(("processes", "expected"), [(1, None), (2, "1")])
def test_with_no_cpus_pytorchs_ranks_get_what_torchrun_gives(processes, expected):
    assert counts(None, processes, distribution=Distribution("pytorch", 2)).get("OMP_NUM_THREADS") == expected
