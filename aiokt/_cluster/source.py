"""Pack this installation's own source for the gateway's pod. Equal source gives equal bytes."""

import functools
import importlib.metadata
import importlib.util
import io
import lzma
import re
import zipfile
from pathlib import Path

_PACKAGES = "aiokt", "aiokt_gateway", "aiokt_pod"
_TERMINAL_ONLY = "rich", "typer", "watchfiles"
# `kubectl apply` copies an object into an annotation, and those hold 256 KiB, here of base64.
PART_SIZE = 180_000


def bootstrap_script() -> str:
    return Path(__file__).with_name("bootstrap.py").read_text(encoding="utf-8")


@functools.cache
def source_parts(shared: bool = False) -> list[bytes]:
    files = {"requirements.txt": "\n".join(_requirements(shared)).encode()}
    for package in _PACKAGES:
        spec = importlib.util.find_spec(package)
        assert spec is not None and spec.origin is not None  # they are one distribution
        root = Path(spec.origin).parent
        for path in root.rglob("*"):
            name = path.relative_to(root.parent)
            if path.is_file() and not any(part.startswith((".", "__pycache__")) for part in name.parts):
                files[name.as_posix()] = path.read_bytes()
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for entry in sorted(files):
            archive.writestr(zipfile.ZipInfo(entry), files[entry])
    packed = lzma.compress(buffer.getvalue(), preset=1)  # the default takes eight times as long
    return [packed[start : start + PART_SIZE] for start in range(0, len(packed), PART_SIZE)]


def _requirements(shared: bool) -> list[str]:
    declared = importlib.metadata.requires("aiokt") or []
    if shared:
        declared = [re.sub(r"""\s*; extra == ["']shared["']$""", "", line) for line in declared]
    return sorted(line for line in declared if "extra ==" not in line and not line.startswith(_TERMINAL_ONLY))
