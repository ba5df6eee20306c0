"""Users' code, as they really lay it out, running in a worker."""

import asyncio

import pytest

import aiokt as kt
from support.mischief import Fragile, Managed, run_script

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("backend")]

DEPLOY = """
if __name__ == "__main__":
    import aiokt as kt
    print(kt.fn(f, name="script").to(kt.Compute(cpus="10m"), stream_logs=False)())
"""


def test_an_edited_helper_takes_effect_and_a_deleted_one_is_gone(tmp_path):
    main = "def f():\n    import helper\n    return helper.VALUE\n" + DEPLOY
    project = {"requirements.txt": "", "main.py": main}
    for value in "12":
        assert run_script(tmp_path, project | {"helper.py": f"VALUE = {value}"}).stdout == f"{value}\n"
    (tmp_path / "helper.py").unlink()
    assert "No module named 'helper'" in run_script(tmp_path, project, check=False).stderr


def test_a_lone_script_goes_without_its_neighbours(tmp_path):
    main = "import os\ndef f(): return [n for n in os.listdir() if n != '__pycache__']\n" + DEPLOY
    assert run_script(tmp_path, {"main.py": main, "taxes.py": "", "notes.txt": ""}).stdout == "['main.py']\n"


def test_a_module_run_with_dash_m_keeps_its_relative_imports_and_data(tmp_path):
    files = {
        "pyproject.toml": "",
        "data.txt": "data",
        "package/__init__.py": "",
        "package/helper.py": "VALUE = 'helper'",
        "package/job.py": "from .helper import VALUE\ndef f(): return VALUE, open('data.txt').read()\n"
        + DEPLOY,
    }
    assert run_script(tmp_path, files, "-m", "package.job").stdout == "('helper', 'data')\n"


def test_a_scripts_classes_are_the_same_on_both_sides(tmp_path):
    script = """
        import dataclasses, enum
        import aiokt as kt

        class Colour(enum.Enum):
            RED = 1
        @dataclasses.dataclass
        class Car:
            colour: Colour
        class Towed(Exception):
            def __init__(self, car, *, fee):
                self.car, self.fee = car, fee
        class Garage:
            def __init__(self, car): self.car = car
            def fetch(self): return self.car, isinstance(self.car, Car)
            def tow(self): raise Towed(self.car, fee=5)

        if __name__ == "__main__":
            garage = kt.cls(Garage, name="script").to(kt.Compute(cpus="10m"), {"car": Car(Colour.RED)})
            assert garage.fetch() == (Car(Colour.RED), True)
            try:
                garage.tow()
            except Towed as towed:
                print(towed.car.colour is Colour.RED, towed.fee)
    """
    assert run_script(tmp_path, {"main.py": script}).stdout == "True 5\n"


async def test_deploying_again_keeps_the_pod_and_makes_a_fresh_instance():
    first = await kt.cls(Fragile).to_async(kt.Compute(cpus="10m"))
    pod, _ = await first.who()
    await first.note("old")
    second = await kt.cls(Fragile).to_async(kt.Compute(cpus="10m"))
    assert (await second.who())[0] == pod
    assert await second.note("new") == ["new"]


async def test_a_context_manager_is_entered_and_exited_and_may_own_tasks():
    managed = await kt.cls(Managed).to_async(kt.Compute(cpus="10m"))
    assert await managed.state() == (True, "task ran")
    await kt.cls(Managed).to_async(kt.Compute(cpus="10m"))
    async with kt.AsyncClient() as client:
        assert await anext(
            line async for line in client.logs(managed.service_name, follow=True) if line.text == "exited"
        )


async def test_calls_that_time_out_in_the_queue_never_run():
    slow = await kt.cls(Fragile).to_async(kt.Compute(cpus="10m").serving(concurrency=1))
    async with slow.forever() as holder:
        await anext(holder)
        abandoned = [slow.note.options(timeout=0.05)(n) for n in range(20)]
        errors = await asyncio.gather(*abandoned, return_exceptions=True)
    assert {type(error) for error in errors} == {kt.CallTimeout}
    assert await slow.note("wanted") == ["wanted"]


async def test_calls_of_every_ending_leave_nothing_behind():
    async def one_of_each():
        hanging = asyncio.create_task(remote.mixed("hang"))
        await remote.mixed("plain")
        assert [item async for item in remote.items()] == [1, 2]
        with pytest.raises(ValueError, match="fail"):
            await remote.mixed("fail")
        hanging.cancel()
        await asyncio.wait([hanging])

    remote = await kt.cls(Fragile).to_async(kt.Compute(cpus="10m"))
    before = await remote.tasks()
    for _ in range(50):
        await asyncio.gather(*(one_of_each() for _ in range(250)))
    await remote.tasks()  # behind the last cancellation
    assert await remote.tasks() == before
    async with kt.AsyncClient() as client:
        status = await client.status(remote.service_name)
    assert (status.queued, [replica.in_flight for replica in status.replicas]) == (0, [0])
