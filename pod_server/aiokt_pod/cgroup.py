"""What this process's control group, v1 or v2, says about memory."""

import contextlib
import functools
import re
from pathlib import Path

_ROOT = "/sys/fs/cgroup"
_UNLIMITED = 1 << 60


def oom_kills() -> int:
    found = re.search(r"^oom_kill (\d+)", _read("memory.events", "memory.oom_control"), re.MULTILINE)
    return int(found[1]) if found else 0


def memory_limit() -> int | None:
    text = _read("memory.max", "memory.limit_in_bytes").strip()
    return int(text) if text.isdigit() and int(text) < _UNLIMITED else None


def _read(*names: str) -> str:
    for directory in _directories():
        for name in names:
            with contextlib.suppress(OSError):
                return Path(directory, name).read_text()
    return ""


@functools.cache
def _directories() -> list[str]:
    """Where the group may be. A container can see its own at the root, whatever /proc calls it."""
    named = []
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers in ("", "memory"):
                named.append(f"{_ROOT}/{controllers}{path}")
    return [*named, f"{_ROOT}/memory", _ROOT]
