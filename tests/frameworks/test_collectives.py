"""Real collectives, with each framework that is installed."""

import importlib.util

import pytest

import aiokt as kt
from support.collectives import LIBRARIES, Jax, TensorFlow, Torch, install

pytestmark = [pytest.mark.early, pytest.mark.timeout(400)]


def needs(library):
    return pytest.mark.skipif(not importlib.util.find_spec(library), reason=f"needs {library}")


@needs("torch")
def test_pytorch_comes_through_faults_and_a_failed_redeploy():
    compute = kt.Compute(env_vars={"ROLE_NAME": "mine"}).distribute("pytorch", workers=2)
    gang = kt.cls(Torch).to(compute)
    try:
        assert gang.launch() == [(True, "0", "0", "mine"), (True, "1", "1", "mine")]
        assert gang.all_reduce() == [3, 3]
        with pytest.raises(ValueError, match=r"(?s)bad shard.*rank 1"):
            gang.all_reduce(raises_on=1)
        with pytest.raises(kt.WorkerCrashed, match=r"rank 0 .* code 3"):
            gang.all_reduce(exits_on=0)
        assert gang.all_reduce() == [3, 3]
        with pytest.raises(kt.StartupError, match="on rank 1: KeyError"):
            kt.cls(Torch).to(compute, init_args={"fails_on": 1})
        assert gang.all_reduce() == [3, 3]
    finally:
        gang.teardown()


@pytest.mark.cluster
def test_pytorch_on_the_cluster(cluster):
    with kt.fn(install).ephemeral(kt.Compute(cpus="10m", volumes=[LIBRARIES])) as installer:
        installer("torch==2.13.0")
    compute = kt.Compute(cpus="10m", volumes=[LIBRARIES]).distribute("pytorch", workers=2)
    with kt.cls(Torch).ephemeral(compute, init_args={"from_volume": True}) as gang:
        assert gang.all_reduce() == [3, 3]


@needs("jax")
def test_jax():
    with kt.cls(Jax).ephemeral(kt.Compute().distribute("jax", workers=2, num_proc=2)) as gang:
        assert gang.all_gather() == [[1, 2, 3, 4]] * 4


@needs("tensorflow")
def test_tensorflow():
    with kt.cls(TensorFlow).ephemeral(kt.Compute().distribute("tensorflow", workers=2, num_proc=2)) as gang:
        assert gang.all_reduce() == [10] * 4
