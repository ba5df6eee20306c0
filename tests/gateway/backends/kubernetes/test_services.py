"""From the public interface to real pods: what reaches them, how they fail, and what they outlive."""

import contextlib

import pytest

import aiokt as kt
from aiokt._cluster.api import path_to
from aiokt._cluster.rollout import gateway_pods
from support.groups import pod_template
from support.kube import delete_pod, evict, existing, objects_of, until
from support.resident import Resident

pytestmark = [pytest.mark.anyio, pytest.mark.cluster, pytest.mark.early]

POD_SERVER = (
    'for p in /proc/[0-9]*; do grep -q "run_module..aiokt_po[d]" $p/cmdline && kill -9 ${p#/proc/}; done'
)


async def deploy(name, word="hello", *, drain_timeout=1, **options):
    compute = kt.Compute(**{"cpus": "10m"} | options).serving(drain_timeout=drain_timeout)
    return await kt.cls(Resident, name=name).to_async(compute, init_args={"word": word})


@pytest.fixture(scope="module")
async def resident(cluster):
    return await deploy("resident", memory="300Mi")


async def test_compute_reaches_the_pod_and_teardown_leaves_nothing(cluster, priority_class):
    toleration = {"key": "spot", "operator": "Exists", "effect": "NoSchedule"}
    remote = await deploy(
        "dressed",
        memory="400Mi",
        disk_size="200Mi",
        shared_memory_limit="96Mi",
        gpu_anti_affinity=True,
        node_selector={"kubernetes.io/os": "linux"},
        tolerations=[toleration],
        priority_class_name=priority_class,
        scheduler_name="default-scheduler",
        queue="research",
        image_pull_policy="IfNotPresent",
        working_dir="/tmp",
        labels={"team": "ml"},
        annotations={"note": "é $(x)"},
        env_vars={"PRICE": "$(POD_NAME) $$"},
        service_template=pod_template(containers=[{"env": [{"name": "EXTRA", "value": "1"}]}]),
    )
    [pod] = objects_of(cluster, remote.service_name, "Pod")
    meta, spec, [container] = pod["metadata"], pod["spec"], pod["spec"]["containers"]
    limits = {"memory": "400Mi", "ephemeral-storage": "200Mi"}
    assert container["resources"] == {"limits": limits, "requests": limits | {"cpu": "10m"}}
    assert container["imagePullPolicy"] == "IfNotPresent"
    assert {"startupProbe", "readinessProbe", "livenessProbe"} <= container.keys()
    assert (spec["nodeSelector"], spec["priorityClassName"]) == (
        {"kubernetes.io/os": "linux"},
        priority_class,
    )
    assert toleration in spec["tolerations"] and "DoesNotExist" in str(spec["affinity"])
    assert {"team": "ml", "kueue.x-k8s.io/queue-name": "research"}.items() <= meta["labels"].items()
    assert meta["annotations"]["note"] == "é $(x)"

    inside = await remote.surroundings()
    env = inside.pop("env")
    assert inside == {"directory": "/tmp", "shm": 96 * 2**20, "user": (1000, "aiokt"), "token": False}
    assert (env["PRICE"], env["EXTRA"]) == ("$(POD_NAME) $$", "1")
    assert (env["POD_NAME"], env["POD_NAMESPACE"]) == (meta["name"], cluster.namespace)
    assert env["POD_IP"] == pod["status"]["podIP"]
    assert not [name for name in env if name.startswith("AIOKT_POD_")]

    await until(
        lambda: objects_of(cluster, remote.service_name, "Pod")[0]["status"]["containerStatuses"][0]["ready"]
    )
    await remote.teardown()
    await until(lambda: not objects_of(cluster, remote.service_name))


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"image": "localhost:1/absent:1"}, kt.ImagePullError, "localhost:1/absent:1"),
        ({"image": kt.Image(python_path="/no/python")}, kt.PodContainerError, "no usable Python.*/no/python"),
        (
            {"service_template": pod_template(containers=[{"command": ["sh", "-c", "echo bang; exit 3"]}])},
            kt.PodContainerError,
            r"keeps exiting \(exit code 3\):\nbang",
        ),
        ({"queue": "research", "launch_timeout": 12}, kt.QueueUnschedulableError, "kai-scheduler"),
        ({"service_account_name": "admin"}, kt.AuthError, "service account 'admin'"),
        ({"service_template": pod_template(securityContext={"runAsUser": 0})}, kt.AuthError, "PodSecurity"),
    ],
    ids=["image", "python", "crash loop", "no scheduler", "account", "admission"],
)
async def test_a_launch_that_cannot_work_says_why_and_leaves_nothing(cluster, options, error, text):
    with pytest.raises(error, match=text):
        await deploy("doomed", **options)
    await until(lambda: not objects_of(cluster, "doomed"))


async def test_a_pod_with_no_node_says_why_while_it_waits(cluster, capfd):
    with pytest.raises(kt.ResourceNotAvailableError, match=r"Insufficient nvidia\.com/gpu"):
        await deploy("huge", gpus=200, launch_timeout=12)
    assert "Insufficient nvidia.com/gpu" in capfd.readouterr().err


async def test_a_gangs_pods_find_each_other_by_name(cluster):
    compute = kt.Compute(cpus="10m").distribute("spmd", workers=2)
    gang = await kt.cls(Resident, name="gang").to_async(compute)
    names = {each["metadata"]["name"] for each in objects_of(cluster, gang.service_name, "Service")}
    [name] = names - {gang.service_name}
    first, second = sorted(
        objects_of(cluster, gang.service_name, "Pod"), key=lambda pod: pod["metadata"]["name"]
    )
    assert await gang.say() == [("hello", pod["metadata"]["name"]) for pod in (first, second)]
    assert await gang.resolve(f"{name}-1.{name}") == [second["status"]["podIP"]] * 2
    await gang.teardown()


async def test_a_quota_is_named(cluster):
    quota = {"hard": {"requests.nvidia.com/gpu": "1"}}
    with existing(cluster.api, "ResourceQuota", cluster.namespace, "one-gpu", spec=quota) as place:
        await until(lambda: cluster.api.find(place)["status"].get("used"))
        with pytest.raises(kt.ResourceNotAvailableError, match="exceeded quota: one-gpu"):
            await deploy("greedy", gpus=2)


async def test_a_call_that_runs_out_of_memory(resident):
    with pytest.raises(kt.PodTerminatedError) as killed:
        await resident.fill_memory()
    assert killed.value.oom_killed
    assert (await resident.say())[0] == "hello"


async def test_a_call_whose_pod_is_evicted(cluster, resident):
    async with resident.hold() as stream:
        name = await anext(stream)
        assert evict(cluster, name)
        with pytest.raises(kt.PodTerminatedError) as ended:
            await anext(stream)
    assert (ended.value.reason, ended.value.evicted, ended.value.pod_name) == ("Evicted", True, name)


async def test_a_deleted_pods_replacement_loads_the_serving_revision(cluster, resident):
    _, before = await resident.say()
    redeployed = await deploy("resident", "again", memory="300Mi")
    async with redeployed.hold() as stream:
        assert await anext(stream) == before
        delete_pod(cluster, before)
        with pytest.raises(kt.PodTerminatedError) as ended:
            await anext(stream)
    assert (ended.value.reason, ended.value.evicted) == ("Deleted", False)
    word, after = await redeployed.say()
    assert word == "again" and after != before


async def test_a_restarted_container_serves_again(cluster, resident):
    before = await resident.say()
    async with resident.hold() as stream:
        await anext(stream)
        with contextlib.suppress(kt.TransientError):
            await resident.compute.run_bash_async(POD_SERVER)
        with pytest.raises(kt.PodTerminatedError, match="exit code 137"):
            await anext(stream)
    assert await resident.say() == before


async def test_services_outlive_the_gateways_pod(cluster, resident):
    def gateways():
        return {pod["metadata"]["name"] for pod in gateway_pods(cluster.api, cluster.install_namespace)}

    async def answer(unlike=None):
        with contextlib.suppress(kt.TransientError):
            return said if (said := await resident.say()) != unlike else None

    before, [old] = await resident.say(), gateways()
    async with kt.AsyncClient() as client:
        revision = (await client.status(resident.service_name)).revision
    cluster.api.delete(path_to("Pod", cluster.install_namespace, old))
    await until(lambda: old not in gateways())
    assert await until(answer) == before
    # The pod gets its runtime and its code from the new gateway.
    delete_pod(cluster, before[1])
    word, _ = await until(lambda: answer(unlike=before))
    assert word == before[0]
    async with kt.AsyncClient() as client:
        assert (await client.status(resident.service_name)).revision == revision
