"""The gateway's first process on a stock Python image. It runs alone, with only the standard library.

Unpacks the source that lies beside it, installs the libraries, and becomes the module that it is given.
Both are kept on the volume under the hash of what they came from, so a restart needs no package index.
"""

import fcntl
import hashlib
import io
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import zipfile
from collections.abc import Callable
from lzma import decompress
from pathlib import Path


def lock(volume: Path) -> None:
    """Wait until no gateway runs from these files. The one that this process becomes keeps the lock."""
    volume.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(volume / "lock", os.O_WRONLY | os.O_CREAT, 0o660)
    os.set_inheritable(descriptor, True)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        print(f"Waiting for the gateway that is using {volume} to stop: only one runs at a time", flush=True)
        fcntl.flock(descriptor, fcntl.LOCK_EX)


def kept(parent: Path, key: bytes, fill: Callable[[Path], None]) -> Path:
    """The directory for `key`, made whole or not at all. Its predecessors are removed."""
    directory = parent / hashlib.sha256(key).hexdigest()[:16]
    if not directory.exists():
        partial = parent / "partial"
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        fill(partial)
        os.sync()
        partial.rename(directory)
    for other in set(parent.iterdir()) - {directory}:
        shutil.rmtree(other, ignore_errors=True)
    return directory


def install(requirements: Path, target: Path) -> None:
    print("Installing the gateway's libraries", flush=True)
    options = ["--quiet", "--no-compile", "--no-cache-dir", "--disable-pip-version-check", "--retries", "2"]
    pip = [sys.executable, "-m", "pip", "install", *options, "--target", str(target), "-r", str(requirements)]
    if subprocess.run(pip).returncode:
        sys.exit(
            "pip could not install the gateway's libraries. Name an index that the cluster can reach with "
            "`kt install --gateway-index URL`, or a ready image with --image."
        )


def main(volume: str, module: str, *arguments: str) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # process 1 has no default handlers
    lock(Path(volume))
    here = Path(sys.argv[0]).parent
    archive = b"".join(part.read_bytes() for part in sorted(here.glob("part-*")))
    source = kept(
        Path(volume, "source"),
        archive,
        lambda to: zipfile.ZipFile(io.BytesIO(decompress(archive))).extractall(to),
    )
    requirements = source / "requirements.txt"
    key = requirements.read_bytes() + sysconfig.get_config_var("SOABI").encode()
    libraries = kept(Path(volume, "libraries"), key, lambda to: install(requirements, to))
    os.environ["PYTHONPATH"] = f"{source}:{libraries}"
    # The official images have no bytecode for the standard library, and compiling it doubles a start.
    bytecode = libraries / "__pycache__"
    os.environ["PYTHONPYCACHEPREFIX"] = str(bytecode)
    kept(bytecode / source.parent.relative_to("/"), archive, lambda _: None)  # drops that of older source
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])  # until the gateway has its own handler
    os.execv(sys.executable, [sys.executable, "-m", module, *arguments])


if __name__ == "__main__":
    main(*sys.argv[1:])
