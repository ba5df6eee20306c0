"""What a deployed service's `compute` shows and runs."""

import pytest

import aiokt as kt
from support.inspector import deploy

AWKWARD = "$(POD_NAME) $HOME 'é'\nsecond line"


@pytest.fixture(scope="module")
def service(backend):
    return deploy("compute", replicas=2, env_vars={"AWKWARD": AWKWARD, "N": 3}, labels={"team": "ml"})


def test_variables_arrive_as_written(service):
    assert service.variables("AWKWARD", "N") == [AWKWARD, "3"]
    assert service.compute.get_env_vars(["AWKWARD", "ABSENT", "$(id)"]) == {"AWKWARD": AWKWARD}


def test_commands_run_on_every_pod_or_the_chosen_one(service):
    compute = service.compute
    first, second = compute.pod_names()
    assert compute.is_up()
    assert compute.run_bash(["echo $POD_NAME", "echo no >&2; exit 3"]) == [
        [0, f"{first}\n", ""],
        [0, f"{second}\n", ""],
        [3, "", "no\n"],
        [3, "", "no\n"],
    ]
    assert compute.run_bash("echo $POD_NAME", node=1) == [[0, f"{second}\n", ""]]
    with pytest.raises(ValueError, match=f"no pod 'other'; its pods are {first}"):
        compute.run_bash("true", node="other")


@pytest.mark.anyio
async def test_a_service_that_is_looked_up_has_its_compute(service):
    compute = (await kt.Cls.from_name_async("compute")).compute
    assert (compute.cpus, compute.replicas, compute.labels) == ("10m", 2, {"team": "ml"})
    assert [pod.state for pod in await compute.pods_async()] == ["ready", "ready"]


def test_a_kubeconfig_that_is_not_the_configured_one_is_refused(backend, tmp_path):
    with pytest.raises(ValueError, match="kubeconfig_path"):
        deploy("elsewhere", kubeconfig_path=tmp_path / "config")


def test_a_service_that_is_torn_down_has_no_pods(backend):
    service = deploy("brief")
    compute = service.compute
    service.teardown()
    assert (compute.is_up(), compute.pods()) == (False, [])
