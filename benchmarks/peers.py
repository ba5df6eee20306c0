"""Each peer's own virtual environment."""

import shutil
import subprocess
import sys
from pathlib import Path

REQUIREMENTS = {
    "ray": ["ray[serve]", "numpy"],
    "dask": ["dask[distributed]", "numpy"],
    "kubetorch": ["kubetorch[server]"],
    "pgqueuer": ["pgqueuer[asyncpg]"],
    "dbos": ["dbos"],
}
_ROOT = Path(__file__).parent / ".peers"


def python(peer: str) -> Path:
    return _ROOT / peer / "bin" / "python"


def install(peer: str) -> None:
    directory = _ROOT / peer
    if uv := shutil.which("uv"):
        create = [uv, "venv", "--allow-existing", "--python", sys.executable, str(directory)]
        add = [uv, "pip", "install", "--compile-bytecode", "--python", str(python(peer))]
    else:
        create = [sys.executable, "-m", "venv", str(directory)]
        add = [str(python(peer)), "-m", "pip", "install"]
    subprocess.run(create, check=True)
    subprocess.run([*add, "--upgrade", *REQUIREMENTS[peer]], check=True)
