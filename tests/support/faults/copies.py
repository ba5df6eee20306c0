"""Targets outside the checkout, so that a deploy sends one file."""

import contextlib
import importlib
import shutil
import sys
import tempfile
from pathlib import Path

import pytest


@contextlib.contextmanager
def copy_of(module):
    name = f"fault_{Path(module.__file__).stem}"
    with tempfile.TemporaryDirectory() as directory, pytest.MonkeyPatch.context() as patch:
        shutil.copy(module.__file__, f"{directory}/{name}.py")
        patch.syspath_prepend(directory)
        try:
            yield importlib.import_module(name)
        finally:
            del sys.modules[name]
