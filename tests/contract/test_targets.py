"""Users' code, as they really lay it out, running in a worker."""

import textwrap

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
        def refit(data, method="fork"):
            with multiprocessing.get_context(method).Pool(1) as pool:
                return pickle.dumps(pool.apply_async(double, [pickle.loads(data)]).get(60))
        def f(data): return refit(data), mode, args.password, logging.getLogger(__name__).name

        if __name__ == "__main__":
            import aiokt as kt
            data, compute = pickle.dumps(Fitted(1.0)), kt.Compute(cpus="10m")
            remote = kt.fn(f, name="script").to(compute)
            fitted, *seen = remote(data)
            assert (pickle.loads(fitted), seen) == (Fitted(2.0), ["fit", "sésame 1", "__main__"]), seen
            assert "same" not in repr(remote._service.spec)
            by_value = kt.fn(lambda data: refit(data, "spawn"), name="script").to(compute)
            assert pickle.loads(by_value(data)) == Fitted(2.0)
    """
    done = run_script(tmp_path, {"main.py": script}, "-X", "utf8", "main.py", "fit", "--password", "sésame 1")
    assert "same" not in done.stdout + done.stderr


def test_a_pickled_target_reaches_the_globals_of_its_script(tmp_path):
    script = """
        import functools, pathlib, sqlite3, threading
        import aiokt as kt
        import library

        DATABASES = {"main": sqlite3.connect(":memory:", check_same_thread=False)}
        LOCK = threading.Lock()

        @functools.lru_cache
        def load_model():
            return int(pathlib.Path(__file__).with_name("weight.txt").read_text())

        def predict(x, by):
            with LOCK:
                return x * by * load_model()

        if __name__ == "__main__":
            offset, doubled, guarded = 100, functools.partial(predict, by=2), library.guarded(3)
            def everything(x):
                [[one]] = DATABASES["main"].execute("select 1")
                return doubled(x) + offset, guarded(), one, load_model.cache_info().misses
            remote = kt.fn(everything, name="script").to(kt.Compute(cpus="10m"))
            print(remote(1), remote(2))
    """
    library = "import threading\nLOCK = threading.Lock()\ndef guarded(n): return lambda: LOCK.locked() or n"
    files = {"main.py": script, "library.py": library, "weight.txt": "7", "requirements.txt": ""}
    assert run_script(tmp_path, files).stdout == "(114, 3, 1, 1) (128, 3, 1, 1)\n"


def test_a_notebooks_target_has_its_caches_its_pool_and_its_source(tmp_path):
    cell = """
        import functools, multiprocessing, typing
        TOKEN = "not for the service"
        Count = typing.NewType("Count", int)

        @functools.cache
        def fibonacci(n):
            return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

        class Model:
            @functools.cached_property
            def weight(self):
                return fibonacci(Count(80))

        def weigh(by):
            return Model().weight // by

        def work(by):
            with multiprocessing.get_context("fork").Pool(1) as pool:
                return pool.apply(weigh, [by or 1]) // by
    """
    session = f"""
        import linecache
        import aiokt as kt
        from aiokt._code import package

        cell = {textwrap.dedent(cell)!r}
        linecache.cache["<cell-5>"] = len(cell), None, cell.splitlines(True), "<cell-5>"  # as IPython does
        exec(compile(cell, "<cell-5>", "exec"))
        made = package(work, "fn")
        assert TOKEN.encode() not in made.blobs[made.code.target.pickled]
        remote = kt.fn(work, name="script").to(kt.Compute(cpus="10m"), stream_logs=False)
        assert remote(1) == 23416728348467685
        try:
            remote(0)
        except ZeroDivisionError as error:
            print(error.remote_traceback)
    """
    shown = python(tmp_path, session, name=None).stdout
    assert 'File "<cell-5>", line 20, in work\n    return pool.apply(weigh, [by or 1]) // by\n' in shown


def test_modules_that_were_loaded_from_a_path_keep_their_names(tmp_path):
    test = """
        import dataclasses, importlib.util, sys
        import aiokt as kt

        @dataclasses.dataclass
        class Box:
            held: object

        def unbox(box, other):
            return Box(box.held + other.weight)

        def test_it():
            spec = importlib.util.spec_from_file_location("my.plugin", "plug-ins/first.py")
            sys.modules[spec.name] = plugin = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(plugin)
            compute = kt.Compute(cpus="10m")
            assert kt.fn(unbox, name="script").to(compute)(Box(1), Weight()) == Box(3)
            assert kt.fn(lambda: unbox(Box(2), Weight()), name="script").to(compute)() == Box(4)
            assert kt.fn(plugin.echo, name="script").to(compute)(plugin.Part(5)) == plugin.Part(5)

        @dataclasses.dataclass
        class Weight:
            weight: int = 2
    """
    plugin = "import dataclasses\n@dataclasses.dataclass\nclass Part:\n n: int\ndef echo(part): return part"
    files = {"pyproject.toml": "", "test/test_json.py": test, "plug-ins/first.py": plugin}
    run_script(tmp_path, files, "-m", "pytest", "-q", "--import-mode=importlib", "-p", "no:cacheprovider")


def test_an_error_names_the_ignore_file_that_left_out_what_is_missing(tmp_path):
    script = """
        import aiokt as kt

        def read():
            return open("data/words.txt").read()

        class Client:
            def __init__(self):
                import api_pb2

        if __name__ == "__main__":
            try:
                kt.fn(read, name="script").to(kt.Compute(cpus="10m"))()
            except FileNotFoundError as error:
                print(*error.__notes__)
            try:
                kt.cls(Client, name="script").to(kt.Compute(cpus="10m"), stream_logs=False)
            except kt.StartupError as error:
                print(error)
    """
    files = {"main.py": script, ".gitignore": "*_pb2.py\ndata/", "api_pb2.py": "", "data/words.txt": ""}
    shown = run_script(tmp_path, files | {"pyproject.toml": ""}).stdout
    for path, rule in ("data/", "data/"), ("api_pb2.py", "*_pb2.py"):
        assert f"{path} was not sent, since {tmp_path.resolve()}/.gitignore has the rule {rule!r}" in shown


def test_a_handle_warns_when_another_target_has_taken_its_derived_name(tmp_path):
    script = """
        import asyncio, warnings
        import aiokt as kt
        import cats, dogs

        def warned(use):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", RuntimeWarning)
                use()
            assert all(each.filename == __file__ for each in caught)
            print([str(each.message) for each in caught if "name=" in str(each.message)])

        if __name__ == "__main__":
            compute = kt.Compute(cpus="10m")
            first = kt.fn(cats.predict).to(compute)
            first.async_ = True
            async def call(): await first()
            asyncio.run(call())
            second = kt.fn(dogs.predict).to(compute)
            warned(lambda: asyncio.run(call()))
            warned(kt.fn(cats.predict).to(compute, get_if_exists=True))
            warned(second)
            second.teardown()
    """
    files = {"main.py": script, "cats.py": "def predict(): ...", "dogs.py": "def predict(): ..."}
    displaced, reused, kept = run_script(tmp_path, files).stdout.splitlines()
    assert "for cats.predict" in displaced and "runs dogs.predict" in displaced
    assert (reused, kept) == (displaced, "[]")
