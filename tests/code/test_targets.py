"""Real interpreters package a target; others, with only the package, load and call it."""

import math
import os
import pickle
import subprocess
import sys

import pytest

from aiokt._code import host, package
from aiokt.wire.storage.manifest import parse_manifest
from support.trees import write_tree

SEND = "\nimport pickle, sys, aiokt._code as c; sys.stdout.buffer.write(pickle.dumps(c.package({})))\n"
GUARDED = "\nif __name__ == '__main__':\n    {}; " + SEND.lstrip()
HELPED = "import helper\ndef f(): return helper.VALUE\n"
LOAD = """
import importlib, pickle, runpy, sys
from aiokt.wire.codecs.targets import load_target
target, paths, pickled = pickle.load(sys.stdin.buffer)
sys.path[:0] = paths
if pickled: obj = load_target(pickled)
elif target.module: obj = getattr(importlib.import_module(target.module), target.qualname)
else: obj = runpy.run_path(target.script)[target.qualname]
print(getattr(obj, "__aiokt_target__", obj)())
"""


class Packaged:
    """What `python ARGUMENTS` packages, if its program ends with SEND."""

    def __init__(self, cwd, *arguments, stdin=None):
        made = pickle.loads(subprocess.check_output([sys.executable, *arguments], cwd=cwd, input=stdin))
        self.target, self.root, self.paths = made.code.target, made.root, made.code.import_paths
        entries = parse_manifest(made.blobs[made.code.manifest])
        self.files = {entry.path: made.blobs[entry.digest].read_bytes() for entry in entries}
        self.pickled = made.blobs.get(self.target.pickled)

    def call(self):
        copy = write_tree(self.root.parent / "copy", self.files)
        request = pickle.dumps((self.target, [str(copy / path) for path in self.paths], self.pickled))
        return subprocess.check_output([sys.executable, "-I", "-c", LOAD], cwd=copy, input=request).strip()


@pytest.fixture
def project(root):
    return write_tree(root, {"pyproject.toml": "", "helper.py": "VALUE = 7"})


def test_a_module_in_a_src_layout_is_sent_even_if_ignored(project):
    files = {"src/ns/pkg/__init__.py": "", "src/ns/pkg/mod.py": HELPED, "src/ns/pkg/requirements.txt": ""}
    write_tree(project, files | {".gitignore": "pkg"})
    program = "import sys; sys.path.insert(0, 'src'); from ns.pkg.mod import f" + SEND.format("f, 'fn'")
    packaged = Packaged(project, "-c", program)
    assert (packaged.target.module, packaged.root, packaged.paths) == ("ns.pkg.mod", project, ("src", "."))
    assert "src/ns/pkg/__init__.py" in packaged.files and packaged.call() == b"7"


def test_a_script_imports_from_its_own_directory_first(project):
    write_tree(project, {"bin/run": HELPED + GUARDED.format("pass", "f, 'fn'"), "bin/helper.py": "VALUE = 8"})
    packaged = Packaged(project.parent, "project/bin/run")
    assert (packaged.target.script, packaged.target.module, packaged.call()) == ("bin/run", None, b"8")


def test_a_module_run_with_dash_m(project):
    source = "from . import VALUE\ndef f(): return VALUE" + GUARDED.format("pass", "f, 'fn'")
    write_tree(project, {"pkg/__init__.py": "VALUE = 9", "pkg/mod.py": source})
    packaged = Packaged(project, "-m", "pkg.mod")
    assert (packaged.target.script, packaged.target.module, packaged.call()) == (
        "pkg/mod.py",
        "pkg.mod",
        b"9",
    )


def test_a_lone_script_brings_only_what_it_imports(root):
    needed = {
        "run.py": "def f():\n import lazy, logging\n return lazy.VALUE"
        + GUARDED.format("__import__('dynamic')", "f, 'fn'"),
        "lazy.py": "from pkg.sub import VALUE\ndef never(): import private",
        "pkg/__init__.py": "",
        "pkg/sub.py": "from ns.a import VALUE",
        "pkg/table.csv": "",
        "ns/a.py": "from .b import *",
        "ns/b.py": "VALUE = 3",
        "dynamic.py": "",
    }
    write_tree(root, needed | dict.fromkeys(["taxes.pdf", "other.py", "ns/c.py", "logging/today.txt"], ""))
    write_tree(root, {".ktignore": "private.*", "private.py": "", "pkg/private.key": ""})
    packaged = Packaged(root, "run.py")
    assert set(packaged.files) == set(needed) and packaged.call() == b"3"


def test_home_is_never_a_project(root, monkeypatch):
    monkeypatch.setenv("HOME", str(root))
    write_tree(root, {".git/HEAD": "", "private": "", "run.py": "def f(): ..." + SEND.format("f, 'fn'")})
    assert set(Packaged(root, "run.py").files) == {"run.py"}


@pytest.mark.parametrize(
    ("source", "name"),
    [
        (HELPED + SEND.format("lambda: f(), 'fn'"), "lambda"),
        (HELPED + "import functools" + SEND.format("functools.partial(f), 'fn'"), "f"),
        (HELPED + "def make():\n def g(): return f()\n return g" + SEND.format("make(), 'fn'"), "g"),
        (
            "import helper\nif __name__ == '__main__':\n def g(): return helper.VALUE"
            + SEND.format("g, 'fn'"),
            "g",
        ),
    ],
    ids=["lambda", "partial", "closure", "under the guard"],
)
def test_what_has_no_importable_name_is_pickled(project, source, name):
    packaged = Packaged(write_tree(project, {"run.py": source}), "run.py")
    assert (packaged.target.name, packaged.target.python) == (name, "{}.{}".format(*sys.version_info))
    assert packaged.call() == b"7"


@pytest.mark.parametrize("how", ["-c", "-"])
def test_a_session_without_a_file_brings_what_it_imported(root, how):
    write_tree(root, {"helper.py": "VALUE = 7", "other.py": ""})
    program = HELPED + SEND.format("f, 'fn'")
    packaged = Packaged(root, how, program, stdin=program.encode())
    assert packaged.pickled and set(packaged.files) == {"helper.py"} and packaged.call() == b"7"


def test_a_decorators_handle_stands_for_its_target(project):
    source = "class Handle:\n def __init__(s, f): s.__aiokt_target__ = f\n@Handle\ndef f(): return 5"
    write_tree(project, {"mod.py": source})
    packaged = Packaged(project, "-c", "import mod" + SEND.format("mod.f.__aiokt_target__, 'fn'"))
    assert (packaged.target.module, packaged.pickled, packaged.call()) == ("mod", None, b"5")


def test_an_app_is_loaded_from_the_module_that_completes_it(project):
    core = "class App(list):\n def __call__(self): return len(self)\napp = App()"
    write_tree(project, {"core.py": core, "web.py": "from core import app as site\nsite.append('route')"})
    packaged = Packaged(project, "-c", "from web import site" + SEND.format("site, 'asgi'"))
    assert (packaged.target.module, packaged.target.qualname, packaged.call()) == ("web", "site", b"1")
    assert Packaged(project, "-c", "import core" + SEND.format("core.App(), 'asgi'")).pickled


@pytest.mark.parametrize("target", [math.sqrt, os.path.join, pytest.approx, subprocess.Popen])
def test_installed_code_is_not_sent(target):
    made = package(target, "fn")
    assert (made.blobs, made.root, made.code.target.module) == ({}, None, target.__module__)


def test_frozen_code_is_not_sent():
    made = package(write_tree, "fn", freeze=True)
    assert (made.blobs, made.code.manifest, made.code.target.module) == ({}, None, "support.trees")


def test_host_leads_nowhere_into_the_live_project(root, monkeypatch):
    libraries = str(root / ".venv/lib/python3/site-packages")
    monkeypatch.chdir(root)
    monkeypatch.setenv("PYTHONPATH", f"{root}/src:/opt/lib")
    monkeypatch.setenv("AIOKT_TOKEN", "secret")
    monkeypatch.setenv("LATIN", os.fsdecode(b"\xe9"))
    with monkeypatch.context() as patch:
        patch.setattr(sys, "path", ["", f"{root}/src", libraries, f"{root}-beside", "hook"])
        found = host(root)
    assert found.path == (libraries, f"{root}-beside", "hook")
    assert found.env["PYTHONPATH"] == "/opt/lib" and not {"AIOKT_TOKEN", "LATIN"} & found.env.keys()
