"""Image steps, as the worker sees their results."""

import importlib.util

import pytest

import aiokt as kt
from support.inspector import deploy
from support.trees import write_tree
from support.wheels import build_wheel


def test_steps_reach_the_worker_and_more_can_be_added(backend, tmp_path, capfd):
    write_tree(tmp_path, {"assets/words.txt": "héllo", "helper/__init__.py": "A = 1", "late.py": "B = 2"})
    for name in ("tinytool", "latetool"):
        build_wheel(tmp_path / "wheels", name)
    image = (
        kt.Image()
        .copy(tmp_path / "assets")
        .copy(tmp_path / "wheels", "~/vendor", contents=True)
        .pip_install(["tinytool --no-index --find-links vendor"])
        .set_env_vars({"GREETING": "hello $WHO"})
        .run_bash('echo "$GREETING $(tinytool)" | tee made.txt')
        .sync_package(tmp_path / "helper")
    )
    service = deploy("imaged", image=image, env_vars={"WHO": "you"})
    assert "hello you 1.0" in "".join(capfd.readouterr())
    assert (service.read("assets/words.txt"), service.read("made.txt")) == ("héllo", "hello you 1.0\n")
    assert (service.attribute("tinytool", "VERSION"), service.attribute("helper", "A")) == ("1.0", 1)
    assert service.variables("GREETING") == ["hello you"]
    assert service.compute.run_bash("tinytool") == [[0, "1.0\n", ""]]
    assert importlib.util.find_spec("tinytool") is None

    pods = service.compute.pod_names()
    service.deploy()
    assert service.compute.pod_names() == pods
    assert "hello you 1.0" not in "".join(capfd.readouterr())

    service.compute.pip_install("latetool --no-index --find-links vendor")
    service.compute.sync_package(tmp_path / "late.py")
    assert (service.attribute("latetool", "VERSION"), service.attribute("late", "B")) == ("1.0", 2)
    pods = service.compute.pod_names()
    assert service.deploy().compute.pod_names() == pods


def test_a_failing_step_is_a_startup_error_with_its_output(backend):
    with pytest.raises(kt.StartupError, match=r"(?s)exit code 3.*disk is 42% full"):
        deploy("unbuilt", image=kt.Image().run_bash("echo disk is $((6 * 7))% full; exit 3"))
