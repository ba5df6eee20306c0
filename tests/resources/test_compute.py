import copy
import pickle
import subprocess
import sys

import pytest

from aiokt import images
from aiokt._resources.compute import Compute
from aiokt._resources.image import Image
from aiokt._resources.secret import Secret
from aiokt._resources.volume import Volume
from aiokt.wire.codecs import dataclass_codec
from aiokt.wire.errors import Error, ServiceNotFound
from aiokt.wire.schema import spec

CODE = spec.Code(spec.Target("fn", "f", module="m", qualname="f"))
EVERYTHING = {
    "cpus": "500m",
    "memory": "2Gi",
    "disk_size": "10G",
    "gpus": 1,
    "gpu_type": ["A100", "L4"],
    "gpu_memory": "8Gi",
    "shared_memory_limit": "1Gi",
    "replicas": 3,
    "image_pull_policy": "Always",
    "working_dir": "/srv/app",
    "env_vars": {"MODE": "$(fast)"},
    "namespace": "team",
    "labels": {"example.com/team": "ml"},
    "annotations": {"note": "any text, even ünïcode"},
    "node_selector": {"disk": "ssd"},
    "tolerations": [{"key": "spot", "operator": "Exists", "effect": "NoSchedule"}],
    "priority_class_name": "high",
    "queue": "research",
    "scheduler_name": "kai-scheduler",
    "service_account_name": "trainer",
    "service_template": {"spec": {"minReadySeconds": 1}},
    "inactivity_ttl": 3600,
    "launch_timeout": 60,
    "allowed_serialization": ["msgpack", "json", "pickle"],
}


def test_every_option_reads_back_and_survives_the_wire():
    compute = Compute(**EVERYTHING).serving(concurrency=4, balance="round_robin", drain_timeout="1m")
    sent = dataclass_codec.load(spec.ServiceSpec, dataclass_codec.dump(compute._spec(CODE)))
    found = Compute._from_spec(sent, "team")
    for each in (compute, found, pickle.loads(pickle.dumps(compute))):
        assert {name: getattr(each, name) for name in EVERYTHING} == EVERYTHING
        assert each._spec(CODE) == sent
    assert (sent.pod.gpu_types, sent.pod.env) == (("A100", "L4"), {"MODE": "$(fast)"})
    assert sent.serving.drain_timeout == 60


def test_the_defaults_ask_only_for_the_callers_python():
    python = spec.ImageSpec(python=f"3.{sys.version_info.minor}")
    assert Compute()._spec(CODE) == spec.ServiceSpec(CODE, spec.PodSpec(image=python))


def test_numbers_and_shorthands():
    pod = Compute(0.25, 1.5, 100, "0.5", env_vars={"N": 3}, gpu_type="gpu/product: L4")._spec(CODE).pod
    assert (pod.cpus, pod.memory, pod.disk_size, pod.env) == ("0.25", "1.5Gi", "100Gi", {"N": "3"})
    assert (pod.gpus, pod.gpu_fraction, pod.node_selector) == (1, 0.5, {"gpu/product": "L4"})
    assert Compute(gpu_type="L4").gpus == 1
    assert Compute(inactivity_ttl="1h30m")._spec(CODE).inactivity_ttl == 5400


def test_settings_supply_defaults(monkeypatch):
    monkeypatch.setenv("KT_LAUNCH_TIMEOUT", "42")
    monkeypatch.setenv("AIOKT_VOLUMES", "cache")
    assert Compute().launch_timeout == 42
    assert Compute()._spec(CODE).pod.volumes == (spec.VolumeRef("cache", "/ktfs/cache"),)
    assert Compute(volumes=[]).volumes == []


def test_a_volume_has_a_path_only_in_a_service():
    with pytest.raises(Error, match="only inside a service"):
        _ = Volume("cache").path


def test_the_mounts_that_a_worker_is_told_of_are_not_default_volumes(monkeypatch):
    monkeypatch.setenv("AIOKT_VOLUMES", '{"a": "/ktfs/a", "b": "/ktfs/b"}')
    assert Compute().volumes == []


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("cpus", "two"),
        ("cpus", 0),
        ("cpus", "2Gi"),
        ("cpus", True),
        ("cpus", float("nan")),
        ("memory", "2GB"),
        ("memory", "512m"),
        ("memory", "2"),
        ("disk_size", -1),
        ("gpus", 1.5),
        ("gpus", "many"),
        ("gpus", -1),
        ("gpu_type", "A100 80GB"),
        ("replicas", 1001),
        ("replicas", "2"),
        ("labels", {"a b": "c"}),
        ("labels", {"a": "c" * 64}),
        ("labels", {"a": "c\n"}),
        ("labels", ["a"]),
        ("annotations", {"a": "x" * 300_000}),
        ("node_selector", {"/a": "b"}),
        ("tolerations", [{"key": "a", "operator": "In"}]),
        ("tolerations", [{"keys": "a"}]),
        ("env_vars", {"1X": "a"}),
        ("env_vars", {"A=B": "a"}),
        ("env_vars", {"A": None}),
        ("env_vars", {"A": "\0"}),
        ("env_vars", {"POD_IP": "a"}),
        ("namespace", "Team"),
        ("queue", "a b"),
        ("image_pull_policy", "always"),
        ("working_dir", "relative"),
        ("service_template", {"spec": {1, 2}}),
        ("inactivity_ttl", "soon"),
        ("inactivity_ttl", 0),
        ("launch_timeout", -5),
        ("allowed_serialization", ["yaml"]),
        ("freeze", "no"),
        ("image", 3),
        ("secrets", [3]),
        ("volumes", ["a", "a"]),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_bad_option_is_named(option, value):
    with pytest.raises(ValueError, match=option):
        Compute(**{option: value})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Compute(gpus=0, gpu_type="L4"), "gpu_type"),
        (lambda: Compute(gpus=2, gpu_memory="4Gi"), "gpu_memory"),
        (lambda: Compute(gpus=0.5, gpu_memory="4Gi"), "gpu_memory"),
        (lambda: Compute(gpus=1, gpu_anti_affinity=True), "gpu_anti_affinity"),
        (
            lambda: Compute(volumes=[Volume("a", mount_path="/x"), Volume("b", mount_path="/x/")]),
            "mount_path",
        ),
        (lambda: Compute(allowed_serialization=["pickle"]).serving(auth=False), "auth=False"),
        (lambda: Compute().serving(balance="random"), "balance"),
        (lambda: Compute().serving(update="gradual"), "update"),
        (lambda: Compute().serving(canary_calls=5), 'need update="canary"'),
        (lambda: Compute().serving(update="canary", canary_calls=0), "canary_calls"),
        (lambda: Compute().serving(update="canary").distribute("spmd", workers=2), "changes as a whole"),
        (lambda: Compute().serving(token_scope="all"), "token_scope"),
        (lambda: Compute().serving(concurrency=0), "concurrency"),
        (lambda: Compute().serving(concurrency=2).autoscale(concurrency=3), "concurrency"),
        (lambda: Compute().autoscale(min_scale=3, max_scale=2), "min_scale=3 is above max_scale=2"),
        (lambda: Compute().autoscale(max_scale=2, initial_scale=3), "initial_scale"),
        (lambda: Compute().autoscale(window="1 fortnight"), "window"),
        (lambda: Compute().autoscale(metric="latency"), "metric"),
        (lambda: Compute().autoscale(metric="reported"), "needs a target"),
        (lambda: Compute().autoscale(target=0), "target"),
        (lambda: Compute().autoscale(target_utilization=0.7), "percentage"),
        (lambda: Compute().autoscale(metric="rps", autoscaler_class="hpa.autoscaling.knative.dev"), "metric"),
        (lambda: Compute(gpu_type=["A100", "L4"]).autoscale(target={"A100": 10}), "target .* 'L4'"),
        (lambda: Compute().autoscale().distribute(workers=2), "autoscale cannot go with distribute"),
        (lambda: Compute().distribute(workers=2).autoscale(), "autoscale cannot go with distribute"),
        (lambda: Compute().distribute("monarch"), "distribution_type"),
        (lambda: Compute().distribute(workers=0), "workers"),
        (lambda: Compute(replicas=3).distribute(workers=2), "replicas=3 contradicts workers=2"),
        (lambda: Compute().distribute(workers=2, quorum_workers=3), "quorum_workers"),
        (lambda: Compute().distribute("ray", 2, num_proc=2), "num_proc"),
        (lambda: Image(image_id="two words"), "image_id"),
        (lambda: Image().set_env_vars({"A B": "c"}), "set_env_vars"),
        (lambda: Image().copy(__file__, "~/../x"), "dest"),
        (lambda: Image().copy(__file__, filter_options="--delete"), "--delete"),
        (lambda: Image().sync_package("no_such_package"), "no_such_package"),
        (lambda: images.Python310(), "3.11"),
        (lambda: Volume("../x"), "name"),
        (lambda: Volume("a", "big"), "size"),
        (lambda: Volume("a", mount_path="/"), "mount_path"),
        (lambda: Volume("a", access_mode="RW"), "access_mode"),
    ],
)
def test_contradictions_and_bad_parts_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_a_refused_change_leaves_the_compute_as_it_was():
    compute = Compute(cpus=1)
    snapshot = copy.copy(compute)
    compute.cpus = 2
    with pytest.raises(ValueError, match="cpus"):
        compute.cpus = "lots"
    compute.labels["a b"] = "c"
    assert (compute.cpus, snapshot.cpus, compute.labels, Compute().labels) == ("2", "1", {}, {})


def test_autoscale_takes_kubetorchs_options():
    compute = Compute().autoscale(
        min_scale=1,
        max_scale=8,
        initial_scale=2,
        metric="rps",
        target=5,
        target_utilization=70,
        window="2m",
        scale_down_delay=0,
        scale_to_zero_pod_retention_period="1h",
        concurrency=9,
        progress_deadline="5m",
        autoscaler_class="kpa.autoscaling.knative.dev",
    )
    made = compute.serving(max_queued=3)._spec(CODE)
    assert made.autoscaling == spec.Autoscaling(1, 8, 2, "rps", 5, 70, 120, 0, 3600)
    assert (made.serving.concurrency, made.serving.max_queued, made.launch_timeout) == (9, 3, 300)
    assert Compute().autoscale(target=4)._spec(CODE).serving.concurrency is None


@pytest.mark.parametrize(
    ("gpus", "kind", "num_proc", "expected"),
    [
        (None, "spmd", None, 1),
        (4, "pytorch", None, 4),
        (4, "tf", 2, 2),
        (4, "ray", None, 1),
        (0.5, "jax", "auto", 1),
    ],
)
def test_processes_per_pod(gpus, kind, num_proc, expected):
    made = Compute(gpus=gpus).distribute(kind, 3, num_proc=num_proc)._spec(CODE)
    assert (made.distribution.num_proc, made.distribution.workers, made.replicas) == (expected, 3, 3)


def test_no_value_shows_in_a_repr_or_a_spec():
    compute = Compute(env_vars={"KEY": "plain"}, secrets=[Secret("db", values={"PASSWORD": "hunter2"})])
    assert "plain" not in repr(compute)
    assert "hunter2" not in f"{compute!r} {compute._spec(CODE)} {pickle.dumps(compute)}"


def test_before_a_deploy_there_are_no_pods():
    assert (Compute().is_up(), Compute().pod_names()) == (False, [])
    with pytest.raises(ServiceNotFound, match="deploy"):
        Compute().run_bash("true")


def test_describing_a_compute_needs_no_library():
    script = """
import sys
before = set(sys.modules)
import aiokt as kt
kt.Compute(image=kt.images.debian().pip_install("a"), secrets=["aws"], volumes=[kt.Volume("a", 1)])
print(*{name.partition(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["aiokt"]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Compute().serving(max_surge=0, max_unavailable="0%"), "cannot both be 0"),
        (lambda: Compute().serving(max_surge="25"), "max_surge must be a count, or a share"),
        (lambda: Compute().serving(max_unavailable=0.5), "max_unavailable must be a whole number"),
        (lambda: Compute().serving(max_surge=1, update="recreate"), 'needs update="rolling"'),
        (lambda: Compute().serving(max_surge=1).distribute(workers=2), "a gang changes as a whole"),
        (lambda: Compute().serving(min_on_demand=1), r"needs Compute\(spot=True\)"),
        (lambda: Compute(spot=True).serving(min_on_demand=1).distribute(), "cannot go with distribute"),
        (lambda: Compute(queue="a", queue_name="b"), "contradicts"),
    ],
)
def test_what_cannot_be_meant_of_rollouts_spot_and_queues_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()
