"""The next worker has libraries imported ahead, but only while they are right for it."""

import os
import sys
import time

import pytest

import aiokt as kt

LIBRARY = """
import os, aiokt
AHEAD, VERSION, FLAVOUR = aiokt.context().service is None, 1, os.environ.get("FLAVOUR")
open(os.path.join({marks!r}, str(os.getpid())), "w").close()
"""
MODEL = """
import os
import heavy

class Model:
    def look(self):
        return [heavy.AHEAD, heavy.VERSION, heavy.FLAVOUR]

    def die(self):
        os._exit(1)
"""


def test_preload(project, tmp_path, monkeypatch, capsys):
    library, marks = tmp_path / "site" / "heavy.py", tmp_path / "marks"
    for directory in library.parent, marks:
        directory.mkdir()
    library.write_text(LIBRARY.format(marks=str(marks)))
    monkeypatch.syspath_prepend(library.parent)
    monkeypatch.setitem(sys.modules, "heavy", type(os)("heavy"))
    project.write(edited=MODEL)

    def deploy():
        return project.deploy(kt.Compute().serving(preload=["heavy"]))

    def wait_for_imports(count):
        while len(os.listdir(marks)) < count:
            time.sleep(0.01)

    assert deploy().look() == [False, 1, None]
    wait_for_imports(2)
    (library.parent / "notes.log").touch()
    model = deploy()
    assert model.look() == [True, 1, None]
    with pytest.raises(kt.WorkerCrashed):
        model.die()
    assert model.look() == [True, 1, None]

    wait_for_imports(4)
    library.write_text(library.read_text().replace(", 1,", ", 22,"))
    assert deploy().look()[1] == 22

    monkeypatch.setenv("FLAVOUR", "shell")
    assert deploy().look() == [False, 22, "shell"]

    in_workers = "import aiokt\nif aiokt.context().service: os.environ['FLAVOUR'] = 'own'"
    project.edit("edited", "import heavy", f"{in_workers}\nimport heavy")
    assert deploy().look() == [False, 22, "own"]
    assert "the project sets FLAVOUR" in capsys.readouterr().err

    (project.root / "vendor").mkdir()
    project.write(edited=MODEL, **{"vendor/heavy": "AHEAD, VERSION, FLAVOUR = False, 'vendored', None"})
    in_workers = "import aiokt, sys\nif aiokt.context().service: sys.path.insert(0, 'vendor')"
    project.edit("edited", "import heavy", f"{in_workers}\nimport heavy")
    assert deploy().look()[1] == "vendored"

    project.write(edited=MODEL, heavy="AHEAD, VERSION, FLAVOUR = False, 'own', None")
    assert deploy().look()[1] == "own"


def look():
    import heavy

    return heavy.AHEAD


def test_a_pool_preloads(client, tmp_path, monkeypatch):
    (tmp_path / "heavy.py").write_text("import aiokt\nAHEAD = aiokt.context().service is None")
    monkeypatch.syspath_prepend(tmp_path)
    for libraries, is_ahead in (["heavy"], True), (["absent"], False):
        assert kt.pool("ahead").to(kt.Compute().serving(preload=libraries)).fn(look)() is is_ahead


def test_slow_imports_are_named(project, tmp_path, monkeypatch, capsys):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "heavy.py").write_text("import time\ntime.sleep(1.5)")
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setitem(sys.modules, "heavy", type(os)("heavy"))
    project.write(edited=MODEL)
    for _ in range(5):  # a stall elsewhere in a load rightly makes imports the lesser part
        project.deploy()
        if "preload=['heavy']" in capsys.readouterr().err:
            return
    pytest.fail("no deploy suggested preload")


def test_preload_takes_modules():
    with pytest.raises(ValueError, match="scikit-learn"):
        kt.Compute().serving(preload=["scikit-learn"])
