"""What a local worker takes over from the process that deploys."""

import os
import sys
from pathlib import Path

from aiokt._code.project import relative_to_project
from aiokt.wire.hooks import THREAD_DEFAULTS
from aiokt.wire.schema.spec import Host


def host(root: Path | None) -> Host:
    """This interpreter and its environment, with no path that leads into the live project.

    A worker's `sys.path` is the snapshot's import paths and then `Host.path`, and nothing more: the
    live tree, which an editable install adds, would supply whatever the snapshot rightly lacks.
    """
    env = {name: value for name, value in os.environ.items() if _is_utf8(name + value)}
    for name in "AIOKT_TOKEN", *env.pop(THREAD_DEFAULTS, "").split(","):
        env.pop(name, None)
    if entries := _outside(root, env.pop("PYTHONPATH").split(os.pathsep) if env.get("PYTHONPATH") else []):
        env["PYTHONPATH"] = os.pathsep.join(entries)
    return Host(python=sys.executable, path=_outside(root, sys.path), env=env)


def _outside(root: Path | None, entries: list[str]) -> tuple[str, ...]:
    # An entry that is no path is a key for an import hook, and must stay as it is.
    paths = (os.path.abspath(e) if os.path.exists(e or ".") else e for e in entries if isinstance(e, str))
    return tuple(
        path
        for path in dict.fromkeys(paths)
        if _is_utf8(path) and not (root and os.path.isabs(path) and relative_to_project(path, root))
    )


def _is_utf8(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True
