"""PyTorch on this machine's NVIDIA GPUs, which nothing else should be using."""

import importlib.util

import pytest

import aiokt as kt
from aiokt_gateway.backends.local.gpus import discover
from support.gpu_targets import Model, Nccl
from support.kube import until

GPUS = len(discover())
pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not (GPUS and importlib.util.find_spec("torch")), reason="needs a GPU and PyTorch"),
]


def test_a_redeploy_works_while_the_model_holds_most_of_the_memory():
    model = kt.cls(Model).to(kt.Compute(gpus=1), init_args={"share": 0.7})
    try:
        kt.cls(Model).to(kt.Compute(gpus=1), init_args={"share": 0.7, "word": "second"})
        assert model.add(1, 2)[::2] == ("second", 3)
    finally:
        model.teardown()


def test_running_out_of_memory_costs_only_that_call():
    with kt.cls(Model).ephemeral(kt.Compute(gpus=1)) as model:
        before = model.add(1, 2)
        with pytest.raises(RuntimeError, match="out of memory"):
            model.allocate_too_much()
        assert model.add(1, 2) == before


def test_a_device_side_assert_gets_a_new_worker():
    with kt.cls(Model).ephemeral(kt.Compute(gpus=1)) as model:
        _, before, _ = model.add(1, 2)
        with pytest.raises(RuntimeError, match="device-side assert"):
            model.index_out_of_range()
        _, after, total = model.add(1, 2)
        assert total == 3 and after != before


def test_nccl_adds_over_every_gpu():
    with kt.cls(Nccl).ephemeral(kt.Compute(gpus=GPUS).distribute("pytorch", workers=1)) as gang:
        assert gang.all_reduce() == [GPUS * (GPUS + 1) // 2] * GPUS


def test_more_replicas_than_gpus_share_them_by_fractions():
    compute = kt.Compute(gpus=0.25, replicas=GPUS + 1)
    with kt.cls(Model).ephemeral(compute, init_args={"share": 0.2}) as model:
        answers = model.add.broadcast(1, 2)
    assert len({pid for _, pid, total in answers.values() if total == 3}) == GPUS + 1


@pytest.mark.anyio
async def test_a_teardown_frees_the_memory():
    everything = kt.Compute(gpus=GPUS)  # so that both use the first
    async with kt.cls(Model, name="watcher").ephemeral(everything) as watcher:

        async def is_free():
            return await watcher.free_share() > 0.8

        async with kt.cls(Model).ephemeral(everything, init_args={"share": 0.6}):
            assert not await is_free()
        await until(is_free, seconds=30)
