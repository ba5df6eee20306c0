"""After an edit, a kept instance answers as a new one would, or else it is a new one."""

import os
import subprocess
import sys
import time

import aiokt as kt

PARTS = """
import enum

LIMIT, HANDLERS, SEEN = 1, {}, []
DEFAULT, OTHER = {"name": "default"}, {"name": "other"}
CURRENT, library = DEFAULT, None
first, second = (lambda: 1), (lambda: 1)

class Mode(enum.Enum):
    FAST = "small"
    SLOW = "large"

MODE = Mode.FAST

def times(factor):
    def decorate(function):
        return lambda *args: factor * function(*args)
    return decorate

@times(2)
def decorated(value=5):
    return value

def low(): return "low"
def high(): return "high"
chosen = active = low
scaled = times(7)(abs)

def switch():
    global CURRENT, MODE, active, library
    import json as library
    CURRENT, MODE, active = OTHER, Mode.SLOW, high

def modes(usual=Mode.FAST):
    return [usual.name, MODE.name]

def see(*, seen=SEEN):
    seen.append(1)
    return len(SEEN)

class Rows:
    def __iter__(self):
        return iter([10])
"""
MODEL = """
import uuid
import parts

parts.LIMIT = 2
parts.HANDLERS["a"] = 1

class Model:
    def __init__(self):
        self.id = uuid.uuid4().hex
        self.callbacks = [parts.first, parts.decorated, parts.chosen]
        self.made = [parts.Mode.FAST.value, parts.scaled(1), *parts.Rows()]
        self.level = 1

    level = property(lambda self: self._level)

    @level.setter
    def level(self, value):
        self._level = value + 100

    def who(self):
        return self.id

    def look(self):
        held = [each() for each in self.callbacks]
        return [parts.LIMIT, *parts.HANDLERS, *held, *self.made, self.level]

    def switch(self):
        parts.switch()

    def switched(self):
        names = [parts.DEFAULT["name"], parts.CURRENT["name"], *parts.modes()]
        return [*names, parts.low(), parts.active(), parts.library.dumps(1), parts.see()]
"""
# A module, its text before and after, what `look` gave and now gives, and whether the instance stays.
EDITS = [
    ("edited", "LIMIT = 2", "LIMIT = 3", 2, 3, True),
    ("edited", 'HANDLERS["a"]', 'HANDLERS["b"]', "a", "b", True),
    ("parts", "= (lambda: 1),", "= (lambda: 4),", 1, 4, True),
    ("parts", "@times(2)", "@times(3)", 10, 15, True),
    ("parts", "value=5", "value=6", 15, 18, True),
    ("parts", "chosen = active = low", "chosen, active = high, low", "low", "high", False),
    ("parts", '"small"', '"tiny"', "small", "tiny", False),
    ("parts", "times(7)", "times(8)", 7, 8, False),
    ("parts", "iter([10])", "iter([11])", 10, 11, False),
    ("edited", "+ 100", "+ 200", 101, 201, False),
]


def test_no_edit_goes_unnoticed(project):
    project.write(edited=MODEL, parts=PARTS)
    model = project.deploy()
    for module, old, new, gave, gives, stays in EDITS:
        who, expected = model.who(), model.look()
        expected[expected.index(gave)] = gives
        project.edit(module, old, new)
        model = project.deploy(keep_state=True)
        assert (model.look(), model.who() == who) == (expected, stays), new


def test_names_that_a_call_has_rebound_stay_so_and_no_others_follow_them(project):
    project.write(edited=MODEL, parts=PARTS)
    model = project.deploy()
    model.switch()
    for count in 1, 2, 3:
        assert model.switched() == [
            "default",
            "other",
            "FAST",
            "SLOW",
            "low",
            f"high{'!' * (count - 1)}",
            "1",
            count,
        ]
        project.edit("parts", '"\nchosen', '!"\nchosen')
        model = project.deploy(keep_state=True)


READER = """
import os, pathlib, sys, uuid
import aiokt as kt

class Model:
    def __init__(self, given=None):
        self.id, self.given = uuid.uuid4().hex, given or sys.argv[1:]

    def look(self):
        return {"id": self.id, "given": self.given}

    def read(self):
        return {file.name: file.read_text() for file in pathlib.Path("weights").iterdir()}

    def mounts(self):
        return len(os.listdir(pathlib.Path("weights").resolve().parent))

    def library(self):
        import outside
        return outside.VERSION

if __name__ == "__main__":
    print(kt.cls(Model, name="scripted").to(kt.Compute(), keep_state=True).look())
"""


def test_mounts_stay_through_edits_until_they_change(project, tmp_path, capsys):
    def put(text):
        (tmp_path / "file").write_text(text)
        kt.put("edited/weights/file", tmp_path / "file")

    def deploy():
        return project.deploy(kt.Compute(mounts={"weights": "edited/weights"}), keep_state=True)

    put("one")
    project.write(edited=READER)
    first = deploy().look()
    (hidden := project.root / "weights").mkdir()
    for name in "file", "more":
        (hidden / name).write_text("the project's")
        model = deploy()
        assert (model.look(), model.read()) == (first, {"file": "one"})

    put("two")
    model = deploy()
    assert model.read() == {"file": "two"} and model.look() != first
    assert "a mount changed" in capsys.readouterr().err
    while model.mounts() > 1:  # the first version goes with its workers
        time.sleep(0.01)


def test_a_ref_in_init_args(project):
    project.write(edited=READER)
    one, two = kt.ref("one"), kt.ref("two")
    first = project.deploy(init_args={"given": one}).look()
    assert project.deploy(init_args={"given": one}, keep_state=True).look() == first
    assert project.deploy(init_args={"given": two}, keep_state=True).look()["given"] == "two"


def test_a_library_that_has_changed(project, tmp_path, monkeypatch, capsys):
    (library := tmp_path / "site" / "outside.py").parent.mkdir()
    library.write_text("VERSION = 1")
    os.utime(library, (0, 0))
    monkeypatch.syspath_prepend(library.parent)
    project.write(edited=READER)
    assert project.deploy().library() == 1
    library.write_text("VERSION = 22")
    os.utime(library, (time.time(), time.time()))  # the file system's own clock is coarser
    assert project.deploy(keep_state=True).library() == 22
    assert "outside.py has changed" in capsys.readouterr().err


def test_the_arguments_of_a_script(project):
    def run(argument):
        command = [sys.executable, "edited.py", argument]
        subprocess.run(command, cwd=project.root, check=True, capture_output=True)
        return kt.Cls.from_name("scripted").look()

    project.write(edited=READER)
    assert run("a") == run("a")
    assert run("b")["given"] == ["b"]
