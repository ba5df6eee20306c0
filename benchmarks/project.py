"""The scratch project that the systems deploy from."""

import re
import shutil
from pathlib import Path

_HERE = Path(__file__).parent
_COPIES = {f"{name}.py": f"bench_{name}.py" for name in ("target", "loads", "visitor", "web")}


def create(root: Path) -> None:
    root.mkdir()
    (root / "pyproject.toml").write_text('[project]\nname = "bench"\nversion = "0"\n')
    for source, name in _COPIES.items():
        shutil.copy(_HERE / source, root / name)


def grow(root: Path, files: int) -> None:
    """Add modules of about 2 kB, until there are `files` files."""
    for number in range(files - len(_COPIES) - 1):
        module = root / "library" / f"part_{number // 50}" / f"module_{number}.py"
        module.parent.mkdir(parents=True, exist_ok=True)
        module.write_text("".join(f"def step_{n}(x):\n    return x + {number}\n\n\n" for n in range(60)))


def edit(root: Path, edition: int) -> None:
    # The size changes too: a cached .pyc cannot tell two edits of one size in one second apart.
    target = root / "bench_target.py"
    target.write_text(re.sub(r"EDITION = \d+", f"EDITION = {edition}", target.read_text()) + "\n")
