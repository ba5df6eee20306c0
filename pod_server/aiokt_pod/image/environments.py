"""Virtual environments that see the packages of the one below, and never write to it. All of it blocks."""

import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Iterable
from pathlib import Path

from aiokt.wire.errors import StartupError

_PRINT_SITES = (
    "import site, sys; print(sys.version.split()[0], *[site.USER_SITE][:bool(site.ENABLE_USER_SITE)],"
    " *site.getsitepackages(), sep='\\n')"
)
_STAND_IN = "AIOKT_STAND_IN"
_TIMEOUT = 120.0  # a thread cannot be cancelled, so one that hung here would hold up every later load


def _python(python: str, *arguments: str, env: dict[str, str]) -> str:
    command = [python, *arguments]
    try:
        done = subprocess.run(
            command, env=env, cwd="/", stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIMEOUT
        )
    except subprocess.TimeoutExpired:
        raise StartupError(f"{python}, which image steps need, hung for {_TIMEOUT:g} seconds") from None
    if done.returncode:
        problem = (done.stderr or done.stdout).decode(errors="replace").strip()[-2000:]
        raise StartupError(f"{python} cannot make the virtual environment that image steps need: {problem}")
    return os.fsdecode(done.stdout)


def inspect(python: str, env: dict[str, str]) -> tuple[str, list[Path]]:
    """An interpreter's version, and the directories of its packages."""
    version, *sites = _python(python, "-c", _PRINT_SITES, env=env).splitlines()
    return version, [Path(site) for site in sites if os.path.isdir(site)]


def distributions(sites: Iterable[Path]) -> dict[str, Path]:
    """The metadata directory of each installed project, where the first site to have it wins."""
    found: dict[str, Path] = {}
    for site in sites:
        for path in sorted(site.glob("*.dist-info")):
            found.setdefault(re.sub(r"[._]+", "-", path.name.partition("-")[0]).lower(), path)
    return found


def site_of(venv: Path) -> Path:
    return next(venv.glob("lib/*/site-packages"))


def create(venv: Path, python: str, below: list[Path], env: dict[str, str], pip: list[str]) -> None:
    """`pip` is what the command of that name runs, since the next on PATH would install elsewhere."""
    _python(python, "-m", "venv", "--without-pip", str(venv), env=env)
    lines = "".join(f"import site; site.addsitedir({str(site)!a})\n" for site in below)
    (site_of(venv) / "_aiokt_below.pth").write_text(lines)
    for name in ("pip", "pip3", site_of(venv).parent.name.replace("python", "pip")) if pip else ():
        (script := venv / "bin" / name).write_bytes(os.fsencode(f'#!/bin/sh\nexec {shlex.join(pip)} "$@"\n'))
        script.chmod(0o755)


def add_stand_ins(site: Path, sites_below: list[Path]) -> None:
    """Make what is installed below look installed here, with no files to remove.

    uv looks only in the one environment, and would else fetch another PyTorch to put over the image's.
    """
    for real in distributions(sites_below).values():
        if (real / "METADATA").is_file():
            (stand_in := site / real.name).mkdir()
            shutil.copyfile(real / "METADATA", stand_in / "METADATA")
            (stand_in / _STAND_IN).touch()
            names = ("METADATA", "RECORD", _STAND_IN)
            (stand_in / "RECORD").write_text("".join(f"{real.name}/{name},,\n" for name in names))


def remove_stand_ins(site: Path) -> None:
    for mark in list(site.glob(f"*.dist-info/{_STAND_IN}")):
        shutil.rmtree(mark.parent)
