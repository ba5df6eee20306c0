"""Users' code, as they really lay it out, running in a worker."""

import pytest

import aiokt as kt
from support.callers import python, run_script
from support.mischief import Managed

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


def test_a_lone_script_sees_edits_to_its_helper_and_sends_nothing_else(tmp_path):
    (tmp_path / "unrelated.txt").write_text("private")
    (tmp_path / "helper.py").write_text("VALUE = 1")
    source = """
        import os, pathlib
        import aiokt as kt

        print("imported")

        def read():
            import helper
            return helper.VALUE, "unrelated.txt" in os.listdir(os.path.dirname(__file__))

        if __name__ == "__main__":
            remote = kt.fn(read).to(kt.Compute(cpus="10m"))
            assert remote() == (1, False)
            pathlib.Path("helper.py").write_text("VALUE = 22")
            assert remote.deploy()() == (22, False)
            os.remove("helper.py")
            try:
                remote.to(remote.compute, stream_logs=False)()
            except ImportError:
                remote.teardown()
                print("gone")
        """
    lines = python(tmp_path, source).stdout.splitlines()
    assert [line.rpartition(") ")[2] for line in lines] == ["imported"] * 3 + ["gone"]
    assert lines[1].startswith("(read-")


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
        class Closed(Exception):
            pass
        class Garage:
            def __init__(self, car): self.car = car
            def fetch(self): return self.car, isinstance(self.car, Car)
            def tow(self): raise Towed(self.car, fee=5)
            def inspect(self, car): return isinstance(car, Car), car.colour
            def enter(self): raise Closed(5)

        if __name__ == "__main__":
            garage = kt.cls(Garage, name="script").to(kt.Compute(cpus="10m"), {"car": Car(Colour.RED)})
            assert garage.fetch() == (Car(Colour.RED), True)
            assert garage.inspect(Car(Colour.RED)) == (True, Colour.RED)
            try:
                garage.enter()
            except Closed as closed:
                print(closed)
            try:
                garage.tow()
            except Towed as towed:
                print(towed.car.colour is Colour.RED, towed.fee)
    """
    assert run_script(tmp_path, {"main.py": script}).stdout == "5\nTrue 5\n"


async def test_a_context_manager_is_entered_and_exited_and_may_own_tasks():
    managed = await kt.cls(Managed).to_async(kt.Compute(cpus="10m"))
    assert await managed.state() == (True, "task ran")
    await kt.cls(Managed).to_async(kt.Compute(cpus="10m"))
    async with kt.AsyncClient() as client:
        assert await anext(
            line async for line in client.logs(managed.service_name, follow=True) if line.text == "exited"
        )


def test_a_script_sees_its_flags_and_pickles_as_main(tmp_path):
    script = """
        import argparse, dataclasses, logging, multiprocessing, pickle, sys

        mode = sys.argv.pop(1)
        parser = argparse.ArgumentParser()
        parser.add_argument("--password", required=True)
        args = parser.parse_args()

        @dataclasses.dataclass
        class Fitted:
            slope: float
        def double(model): return Fitted(2 * model.slope)
        def refit(data):
            with multiprocessing.get_context("fork").Pool(1) as pool:
                return pickle.dumps(pool.apply(double, [pickle.loads(data)]))
        def f(data): return refit(data), mode, args.password, logging.getLogger(__name__).name

        if __name__ == "__main__":
            import aiokt as kt
            data, compute = pickle.dumps(Fitted(1.0)), kt.Compute(cpus="10m")
            remote = kt.fn(f, name="script").to(compute)
            fitted, *seen = remote(data)
            assert (pickle.loads(fitted), seen) == (Fitted(2.0), ["fit", "sésame 1", "__main__"]), seen
            assert "same" not in repr(remote._service.spec)
    """
    done = run_script(tmp_path, {"main.py": script}, "-X", "utf8", "main.py", "fit", "--password", "sésame 1")
    assert "same" not in done.stdout + done.stderr
