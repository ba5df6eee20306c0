"""Whose command line goes with a deploy."""

import importlib.machinery
import json
import sys
import types

import pytest

from aiokt._code.arguments import pack_arguments


@pytest.mark.parametrize(
    ("file", "module", "typed", "expected"),
    [
        ("/p/train.py", None, "-u -W ignore /p/train.py fit -m 2", ["fit", "-m", "2"]),
        ("/p/train.py", None, "-m pdb /p/train.py fit", ["fit"]),
        ("/p/pkg/train.py", "pkg.train", "-m pkg.train fit", ["fit"]),
        ("/p/pkg/__main__.py", "pkg.__main__", "-mpkg fit", ["fit"]),
        ("/p/train.py", None, "/p/train.py", None),
        ("/v/bin/pytest", None, "/v/bin/pytest -x", None),
        (
            "/v/lib/site-packages/ipykernel_launcher.py",
            "ipykernel_launcher",
            "-m ipykernel_launcher -f k",
            None,
        ),
        ("/p/aiokt/cli/__main__.py", "aiokt.cli.__main__", "-m aiokt.cli deploy", None),
        (None, None, "-c pass fit", None),
    ],
)
def test_only_the_users_own_program_has_its_words_sent(monkeypatch, file, module, typed, expected):
    main = types.ModuleType("__main__")
    main.__file__, main.__spec__ = file, module and importlib.machinery.ModuleSpec(module, None)
    monkeypatch.setitem(sys.modules, "__main__", main)
    monkeypatch.setattr(sys, "orig_argv", ["python", *typed.split()])
    monkeypatch.setattr(sys, "argv", [file, "changed"])
    packed = pack_arguments(as_typed=True)
    assert (packed and json.loads(packed)["arguments"]) == expected
    if expected:
        assert json.loads(pack_arguments(as_typed=False))["arguments"] == ["changed"]
