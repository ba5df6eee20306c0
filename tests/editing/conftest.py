import sys
import textwrap

import pytest

import aiokt as kt
from aiokt._declared import targets


@pytest.fixture(scope="module")
def client():
    with kt.testing.gateway() as client:
        yield client


class Project:
    def __init__(self, root, name):
        self.root, self.name = root, name
        root.mkdir()
        (root / "requirements.txt").touch()

    def write(self, **modules):
        for name, source in modules.items():
            (self.root / f"{name}.py").write_text(textwrap.dedent(source))

    def edit(self, module, old, new):
        file = self.root / f"{module}.py"
        assert old in file.read_text()
        file.write_text(file.read_text().replace(old, new))

    def deploy(self, compute=None, **options):
        with targets.imported(str(self.root / "edited.py")) as module:
            return kt.cls(module.Model, name=self.name).to(compute or kt.Compute(), **options)


@pytest.fixture
def project(client, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    return Project(tmp_path / "project", tmp_path.name[-20:].replace("_", "-").strip("-"))
