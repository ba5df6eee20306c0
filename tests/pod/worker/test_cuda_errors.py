"""A worker whose CUDA context is lost for good is replaced. tests/gpu shows it with a real one."""

import os

import httpx
import pytest

import aiokt as kt
from aiokt_pod.worker import cuda_errors
from support import stand_in_driver
from support.gpu_targets import ASSERT, Pretender, pretend, web_app


@pytest.fixture(scope="module")
def with_driver(tmp_path_factory):
    return {"STAND_IN_DRIVER": stand_in_driver.build(tmp_path_factory.mktemp("driver"))}


def lasting(error):
    found = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cuda_errors, "on_lasting", found.append)
        patch.setattr(cuda_errors, "_is_context_lost", lambda: True)
        cuda_errors.review(error)
    return bool(found)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (ASSERT, True),
        ("CUDA error: an illegal memory access was encountered", True),
        ("CUDA error: misaligned address", True),
        ("INTERNAL: Failed to synchronize: CUDA_ERROR_ILLEGAL_ADDRESS", True),
        ("cudaErrorLaunchFailure", True),
        ("CUDA out of memory. Tried to allocate 20.00 GiB", False),
        ("CUDA_ERROR_ILLEGAL_STATE", False),
        ("the parcel has a misaligned address label", False),
    ],
)
def test_only_errors_that_last_count(text, expected):
    assert lasting(RuntimeError(text)) == expected


def test_causes_and_groups_count_and_another_workers_error_does_not():
    wrapped, theirs = ValueError("bad batch"), RuntimeError(ASSERT)
    wrapped.__cause__ = ExceptionGroup("tasks", [KeyError(), RuntimeError(ASSERT)])
    theirs.pod_name, theirs.__context__ = "another", theirs
    circular = ValueError()
    circular.__context__ = circular
    assert (lasting(wrapped), lasting(theirs), lasting(circular)) == (True, False, False)


def test_the_words_alone_cost_no_worker_that_has_no_driver(monkeypatch):
    monkeypatch.setattr(cuda_errors, "on_lasting", pytest.fail)
    cuda_errors.review(ValueError("invalid literal for int(): 'why: unspecified launch failure'"))


def test_the_caller_gets_the_error_and_the_next_call_a_new_worker(with_driver):
    with kt.cls(Pretender).ephemeral(kt.Compute(env_vars=with_driver)) as model:
        pids = {model.run()}
        with pytest.raises(RuntimeError, match="out of memory"):
            model.run("CUDA out of memory")
        for _ in range(2):
            with pytest.raises(RuntimeError, match="a subprocess said"):
                model.run(f"a subprocess said: {ASSERT}")
        assert model.run() in pids
        for _ in range(2):
            with pytest.raises(RuntimeError, match="device-side assert"):
                model.run(ASSERT)
            pids.add(model.run())
        assert len(pids) == 3


def test_so_it_is_in_a_pool(with_driver):
    with kt.pool("cuda").ephemeral(kt.Compute(env_vars=with_driver)) as pool:
        run = pool.fn(pretend)
        before = run()
        with pytest.raises(RuntimeError, match="device-side assert"):
            run(ASSERT)
        assert run() not in (before, os.getpid())


def test_and_in_a_web_app(with_driver):
    with kt.asgi(web_app).ephemeral(kt.Compute(env_vars=with_driver).serving(auth=False)) as app:
        before = httpx.get(app.endpoint()).text
        assert httpx.get(app.endpoint(), params={"assert": 1}).status_code == 500
        after = httpx.get(app.endpoint())
        assert after.status_code == 200 and after.text != before
