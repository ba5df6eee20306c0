"""Deleting a directory in which user code may have made parts read-only."""

import contextlib
import os
import shutil
from pathlib import Path


def remove_tree(path: Path) -> None:
    """Delete a directory, if there is one, read-only parts included."""
    shutil.rmtree(path, ignore_errors=True)
    _make_writable(path)
    for parent, children, _ in os.walk(path):
        for name in children:
            _make_writable(os.path.join(parent, name))
    with contextlib.suppress(FileNotFoundError):
        shutil.rmtree(path)


def _make_writable(directory: str | Path) -> None:
    if not os.path.islink(directory):
        with contextlib.suppress(OSError):
            os.chmod(directory, 0o700)
