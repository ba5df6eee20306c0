"""Canaries, and deploys that are not waited for, from the command line."""

import os

from support.trees import write_tree

MODEL = """\
import pathlib

class Model:
    def __init__(self, pipe=None):
        if pipe:
            pathlib.Path(pipe).read_text()
        {start}

    def version(self):
        return {version}
"""
SERVICES = """\
version: 1
name: shop
services:
  model:
    cls: model.py:Model
    init_args: {{pipe: {pipe}}}
"""


def save(kt, version, start="pass", pipe="null"):
    files = {"model.py": MODEL.format(version=version, start=start), "s.yaml": SERVICES.format(pipe=pipe)}
    write_tree(kt.directory, files | {"requirements.txt": ""})


def deployed(kt, *options):
    [outcome] = kt.json("deploy", "s.yaml", *options)
    return outcome["state"], outcome["revision"]


def test_a_file_is_deployed_with_no_wait_and_its_state_is_an_exit_code(kt, tmp_path_factory):
    os.mkfifo(pipe := tmp_path_factory.mktemp("gate") / "pipe")
    save(kt, 1, pipe=pipe)
    assert kt.json("status", "s.yaml", code=3)["missing"] == ["model"]
    assert deployed(kt, "--no-wait") == deployed(kt, "--no-wait") == ("accepted", 1)
    assert "updating" in kt("status", "s.yaml", code=7).stdout
    assert "goes on" in kt("wait", "s.yaml", "--timeout", "0.1", code=6).stderr
    pipe.write_text("")
    assert kt.json("wait", "s.yaml")["state"] == "ready"

    save(kt, 2, start="raise RuntimeError('no weights')")
    kt("deploy", "s.yaml", code=1)
    assert "no weights" in kt("wait", "model", code=1).stderr
    assert kt.json("status", "s.yaml", code=1)["state"] == "failed"
    save(kt, 1, pipe=pipe)
    assert deployed(kt) == ("deployed", 1)
    assert kt.json("status", "s.yaml")["state"] == "ready"
    kt("teardown", "s.yaml", "--yes")


def test_a_canary_is_made_changed_and_promoted(kt):
    save(kt, 1)
    deployed(kt)
    assert "has no canary" in kt.refuses("promote", "model")
    save(kt, 2)
    assert deployed(kt, "--traffic", "10") == ("canary", 2)
    assert kt("traffic", "model", "100").stdout == "The canary of model takes 100% of its calls.\n"
    assert kt.json("call", "model.version") == 2
    rows = [line.split()[:5] for line in kt("status", "model").stdout.splitlines()]
    assert ["1", "serving", "0%", "1", "0"] in rows and ["2", "canary", "100%", "1", "1"] in rows
    assert kt("promote", "model").stdout == "model serves revision 2.\n"
    assert deployed(kt) == ("unchanged", 2)
    kt("teardown", "s.yaml", "--yes")
