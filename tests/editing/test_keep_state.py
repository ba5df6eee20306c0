"""A live instance takes new code, or starts afresh and says why."""

import asyncio
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import aiokt as kt
from aiokt.wire.host.home import LocalHome

PARTS = """
import dataclasses, decimal, enum

SIZE = 3
SEEN = []
UNSET = object()
SCALE = decimal.Decimal(1)

class Mode(enum.Enum):
    FAST = 1

@dataclasses.dataclass(frozen=True)
class Point:
    x: int
    def show(self):
        return "v1"

class Slotted:
    __slots__ = ("callback",)

class Base:
    def name(self):
        return "v1"

def helper():
    return "v1"

def build():
    return [SCALE] * SIZE
"""
MODEL = """
import functools, os, pathlib, time, uuid
import aiokt as kt
import parts
from parts import SEEN, Base, Mode, Point, build, helper

class Model(Base):
    def __init__(self, size=1):
        self.id, self.weights, self.here = uuid.uuid4().hex, build(), pathlib.Path(__file__).parent
        self.points, self.modes = [Point(1)], {Mode.FAST: (Mode.FAST, Point)}
        self.callbacks = [self.name, helper, functools.partial(helper), lambda: parts.helper()]
        self.slotted = parts.Slotted()
        self.slotted.callback = helper
        self.marks = {"a": parts.UNSET}
        self.config = (self.here / "config.json").exists()

    def name(self):
        return super().name()

    def who(self):
        return self.id

    def versions(self):
        assert isinstance(self.points[0], Point) and self.points == [Point(1)]
        assert self.modes[Mode.FAST] == (Mode.FAST, Point) and SEEN is parts.SEEN
        assert (self.here / "parts.py").read_text().count(helper()) == 3
        return sorted({self.points[0].show(), self.slotted.callback(), *(each() for each in self.callbacks)})

    def note(self, seen=SEEN, unset=parts.UNSET):
        assert self.marks["a"] is unset is parts.UNSET
        seen.append(1)
        return len(SEEN)

    @kt.batched
    def batch(self, items):
        return [helper() for _ in items]

    def wait(self, folder):
        pathlib.Path(folder, "begun").touch()
        while not pathlib.Path(folder, "go").exists():
            time.sleep(0.01)
        return super().name(), isinstance(self.points[0], Point)

    def die(self):
        os._exit(1)
"""


def test_the_instance_takes_new_code(project, tmp_path):
    project.write(edited=MODEL, parts=PARTS)
    model = project.deploy()
    who = model.who()
    for number in 2, 3:
        assert model.note() == number - 1
        project.edit("parts", f"v{number - 1}", f"v{number}")
        project.edit("edited", "    def die", f"    def new{number}(self): return 1\n    def die")
        model = project.deploy(keep_state=True)
        assert (model.who(), model.versions(), model.batch(0)) == (who, [f"v{number}"], f"v{number}")
        assert model.method(f"new{number}")() == 1

    project.edit("parts", "v3", "v4")
    project.edit("parts", "SIZE = 3", "SIZE = 3\nimport aiokt\nassert not aiokt.context().service, 'broken'")
    with pytest.raises(kt.StartupError, match="broken"):
        project.deploy(keep_state=True)
    assert (model.who(), model.versions()) == (who, ["v3"])

    project.edit("parts", "assert not", "assert 1 or")
    with ThreadPoolExecutor() as threads:
        running = threads.submit(model.wait, str(tmp_path))
        try:
            while not (tmp_path / "begun").exists() and not running.done():
                model.who()
            project.deploy(keep_state=True)
        finally:
            (tmp_path / "go").touch()
        assert tuple(running.result()) == ("v4", True)
    assert model.who() == who

    with pytest.raises(kt.WorkerCrashed):
        model.die()
    assert model.versions() == ["v4"] and model.who() != who


def test_it_starts_afresh_and_says_why(project, capsys):
    project.write(edited=MODEL, parts=PARTS)
    seen = {project.deploy().who()}

    def check(why, **options):
        capsys.readouterr()
        who = project.deploy(keep_state=True, **options).who()
        assert why in capsys.readouterr().err and who not in seen
        seen.add(who)

    project.edit("edited", "[Point(1)], {", "[Point(2)], {")
    check("edited.Model.__init__")
    project.edit("parts", "SIZE = 3", "SIZE = 4")
    check("parts.SIZE")
    project.edit("parts", "x: int", "x: int\n    y: int = 0")
    check("fields of parts.Point")
    project.edit("parts", "Decimal(1)", "Decimal(2)")
    check("parts.SCALE")
    (project.root / "config.json").write_text("{}")
    check("config.json has changed")
    check("init_args changed", init_args={"size": 2})
    check("the compute changed", compute=kt.Compute(env_vars={"A": "b"}))


def test_a_gang_keeps_its_ranks_through_a_change_of_gateway(project, capsys):
    def deploy():
        return project.deploy(kt.Compute().distribute(workers=2, num_proc=1), keep_state=True)

    project.write(edited=MODEL, parts=PARTS)
    first = deploy().who()
    # Before the kill, after which pods keep a result that has no receipt yet, and so hold up a swap.
    project.edit("parts", "SIZE = 3", "SIZE = 4")
    assert not set(who := deploy().who()) & set(first)
    assert "parts.SIZE" in capsys.readouterr().err

    gateway = LocalHome(kt.config.home).gateway().process
    gateway.signal(signal.SIGKILL)
    asyncio.run(gateway.exited())
    project.edit("parts", "v1", "v2")
    model = deploy()
    assert (model.who(), model.versions()) == (who, [["v2"], ["v2"]])


def test_only_a_class_has_state():
    with pytest.raises(ValueError, match=r"only kt\.cls"):
        kt.fn(print).to(kt.Compute(), keep_state=True, dryrun=True)


SETTABLE = """
import os, pathlib, time, uuid

def version():
    return "v1"

class Model:
    def __init__(self):
        self.id, self.values = uuid.uuid4().hex, []

    def set(self, value):
        self.values.append(value)

    def look(self):
        return [self.id, version(), self.values]

    def wait(self, folder):
        pathlib.Path(folder, "begun").touch()
        while not pathlib.Path(folder, "go").exists():
            time.sleep(0.01)
        return version()
"""


def test_replicas_sessions_jobs_and_replays_go_through_an_edit_and_its_rollback(project, client, tmp_path):
    def deploy():
        return project.deploy(kt.Compute(replicas=2), keep_state=True)

    def everywhere():
        return sorted(model.look.broadcast().values())

    project.write(edited=SETTABLE)
    model = deploy()
    model.set.options(replay=True).broadcast(1)
    ids = [id for id, _, _ in everywhere()]
    job = model.wait.spawn(str(tmp_path))
    with model.session() as pinned:
        who = pinned.look()[0]
        try:
            while not (tmp_path / "begun").exists():
                model.look()
            project.edit("edited", "v1", "v2")
            deploy()
        finally:
            (tmp_path / "go").touch()
        assert (job.result(), pinned.look()) == ("v2", [who, "v2", [1]])
    assert len(ids) == 2 and everywhere() == [[id, "v2", [1]] for id in ids]
    asyncio.run(client.rollback(project.name))
    assert everywhere() == [[id, "v1", [1]] for id in ids]

    project.edit("edited", "def set", "def away")
    project.deploy(kt.Compute(replicas=2))
    ids = [id for id, _, _ in everywhere()]
    project.edit("edited", "def away", "def set")
    deploy()
    assert everywhere() == [[id, "v2", [1]] for id in ids]  # as a new worker would be told
