import asyncio
import os
import shutil
import subprocess
import sys

import msgpack
import pytest

from aiokt._resources.image import Image
from aiokt.wire.errors import StartupError
from aiokt.wire.host.processes import Process
from aiokt.wire.storage.blobs import BlobStore
from aiokt_pod.image import build, environments
from support.trees import write_tree
from support.wheels import build_wheel

pytestmark = pytest.mark.anyio


class Pod:
    """As much of a pod as building an image needs."""

    def __init__(self, directory):
        self.blobs, self.cache = BlobStore(directory / "blobs", durable=False), directory / "cache"
        self.env = {"PATH": os.defpath, "HOME": str(directory), "PIP_NO_INDEX": "1", "UV_OFFLINE": "1"}
        self.lines = []

    async def build(self, image, output=None, local=True):
        spec, blobs = image._package()
        contents = {
            key: data if isinstance(data, bytes) else data.read_bytes() for key, data in blobs.items()
        }
        self.blobs.write("test", [[digest, 0, data, True] for digest, data in contents.items()])
        return await build(
            spec,
            python=sys.executable,
            env=self.env,
            local=local,
            blobs=self.blobs,
            cache=self.cache,
            output=output or self.lines.append,
        )


@pytest.fixture
def pod(tmp_path):
    return Pod(tmp_path)


def shell(built, command):
    return subprocess.check_output(command, shell=True, env=built.env, cwd=built.overlay, text=True).split()


async def test_variables_expand_in_order_and_need_no_cache(pod):
    image = Image().set_env_vars({"A": "${HOME}/a", "B": "$A:$UNSET:$$A:$(id)"})
    built = await pod.build(image)
    assert built.env["B"] == f"{pod.env['HOME']}/a::$A:$(id)"
    assert (built.python, built.path, built.overlay) == (sys.executable, (), None)
    assert "A" not in pod.env and not pod.cache.exists()


@pytest.mark.parametrize("installer", ["pip", "uv"])
async def test_packages_are_layered_over_the_users_own(installer, pod, tmp_path):
    if installer == "uv":
        (tools := tmp_path / "tools").mkdir()
        (tools / "uv").symlink_to(shutil.which("uv") or pytest.importorskip("uv").find_uv_bin())
        pod.env["PATH"] += f":{tools}"
    # There is no index, so the installer must find pytest among the user's own packages.
    build_wheel(tmp_path / "wheels", "tinytool", requires=["pytest"])
    build_wheel(tmp_path / "wheels", "msgpack", "99.0")
    image = Image().copy(tmp_path / "wheels").pip_install("tinytool --no-index --find-links wheels")
    built = await pod.build(image.pip_install("wheels/msgpack-99.0-py3-none-any.whl --no-index"))
    script = "import msgpack, pytest, tinytool; print(msgpack.VERSION)"
    assert shell(built, f"tinytool; python -c '{script}'") == ["1.0", "99.0"]
    assert any("Successfully installed" in line for line in pod.lines) == (installer == "pip")
    assert not list(pod.cache.rglob("pytest*"))
    untouched = f"PYTHONPATH= {sys.executable} -c 'import msgpack; print(msgpack.__version__)'"
    assert shell(built, untouched) == [msgpack.__version__]


async def test_pip_in_a_shell_step_or_install_cmd_stays_private(pod, tmp_path):
    pod.env["PATH"] = f"{os.path.dirname(sys.executable)}:{os.defpath}"
    pod.env["PIP_TARGET"] = str(tmp_path / "elsewhere")
    wheel = build_wheel(tmp_path, "tinytool")
    image = Image(install_cmd="echo installing").pip_install(["a>=1", "$(echo b)"])
    built = await pod.build(image.run_bash(f"pip install {wheel}"))
    assert "installing a>=1 $(echo b)" in pod.lines
    [place] = shell(built, "python -c 'import tinytool; print(tinytool.__file__)'")
    assert place.startswith(str(pod.cache))


async def test_steps_run_again_only_from_the_first_that_changed(pod, tmp_path):
    write_tree(tmp_path, {"data/a.txt": "one\n"})

    def image(**how):
        first = (
            Image().run_bash('echo "first-$MODE" >> ~/runs').copy(tmp_path / "data", "~/in", contents=True)
        )
        return first.run_bash("echo second >> ~/runs; echo more >> in/a.txt", **how)

    await pod.build(image())
    await pod.build(image())
    assert shell(await pod.build(image(force=True)), "cat in/a.txt") == ["one", "more"]
    write_tree(tmp_path, {"data/a.txt": "three\n"})
    assert shell(await pod.build(image()), "cat in/a.txt") == ["three", "more"]
    pod.env["MODE"] = "b"
    await pod.build(image())
    assert (tmp_path / "runs").read_text().split() == ["first-", *["second"] * 3, "first-b", "second"]


async def test_pods_that_share_a_cache_run_a_step_once(pod, tmp_path):
    image = Image().run_bash("echo run >> ~/runs; echo made > result")
    results = await asyncio.gather(*(pod.build(image) for _ in range(4)))
    assert [shell(built, "cat result") for built in results] == [["made"]] * 4
    assert (tmp_path / "runs").read_text() == "run\n"


async def test_a_failure_has_the_output_and_is_not_cached(pod, tmp_path):
    image = Image().run_bash("touch litter; printf 'no newline' >&2; test -e ~/mended || exit 7")
    with pytest.raises(StartupError, match=r"(?s)step 1 .* exit code 7:\nno newline"):
        await pod.build(image)
    assert not list(pod.cache.rglob("litter"))
    (tmp_path / "mended").touch()
    assert shell(await pod.build(image), "ls") == ["litter"]


async def test_output_streams_and_cancelling_ends_every_process(pod, tmp_path):
    image = Image().run_bash("test -e ~/quick || { sleep 600 & echo $!; wait; }")
    lines = asyncio.Queue()
    building = asyncio.create_task(pod.build(image, lines.put_nowait))
    await lines.get()  # the step's heading
    child = Process.of(int(await lines.get()))
    building.cancel()
    with pytest.raises(asyncio.CancelledError):
        await building
    await asyncio.wait_for(child.exited(), 60)
    (tmp_path / "quick").touch()
    await pod.build(image)


def test_an_interpreter_that_hangs_is_given_up_on(tmp_path, monkeypatch):
    (python := tmp_path / "python").write_text("#!/bin/sh\nexec sleep 60\n")
    python.chmod(0o755)
    monkeypatch.setattr(environments, "_TIMEOUT", 0.1)
    with pytest.raises(StartupError, match="hung"):
        environments.inspect(str(python), {"PATH": os.defpath})


async def test_a_background_process_does_not_hold_a_step_up(pod):
    await pod.build(Image().run_bash("sleep 600 & echo started"))
    assert pod.lines[-1] == "started"


async def test_sync_package_takes_a_name_a_package_or_a_project(pod, tmp_path, monkeypatch):
    files = ["lib/named/__init__.py", "lib/single.py", "folder/__init__.py", "project/src/inner/__init__.py"]
    write_tree(tmp_path, dict.fromkeys(files, ""))
    monkeypatch.syspath_prepend(tmp_path / "lib")
    image = Image().sync_package("named").sync_package("single")
    built = await pod.build(image.sync_package(tmp_path / "folder").sync_package(tmp_path / "project"))
    assert shell(built, f"{built.python} -P -c 'import named, single, folder, inner; print(1)'") == ["1"]


async def test_what_would_leave_the_cache_or_is_not_there_is_refused(pod, tmp_path, monkeypatch):
    monkeypatch.setattr("aiokt_pod.image.steps._TEMPORARY", (tmp_path / "tmp",))
    await pod.build(Image().copy(__file__, str(tmp_path / "tmp")))
    assert os.listdir(tmp_path / "tmp") == [os.path.basename(__file__)]
    with pytest.raises(StartupError, match="this machine's own files"):
        await pod.build(Image().copy(__file__, str(tmp_path / "etc")))
    with pytest.raises(StartupError, match="python_path"):
        await pod.build(Image(python_path="no-such-python"), local=False)


async def test_only_layers_long_unused_and_held_by_nobody_are_collected(pod):
    held = (await pod.build(Image().copy(__file__))).overlay.parent
    recent, stale = (shutil.copytree(held, held.with_name(name)) for name in ("recent", "stale"))
    for layer in (held, stale):
        os.utime(layer / "complete", (0, 0))
    await pod.build(Image().copy(__file__, "elsewhere"))
    assert [layer.exists() for layer in (held, recent, stale)] == [True, True, False]
