"""Packs the runtime: `python archive.py PORTABLE.zip NATIVE.zip PACKAGE_DIRECTORY...`.

It is a program of its own because compiling would hold the gateway's GIL.
"""

import importlib.util
import io
import marshal
import sys
from collections.abc import Iterator
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

import typing_extensions

SPARE_PIP = "pip.zip"  # as in aiokt.wire.schema.loading, which this program cannot import
NATIVE_ONLY = ("uvloop",)  # The others fall back to pure Python.
_UNCHECKED_HASH = (1).to_bytes(4, "little")  # Bytecode of this kind is valid whatever the files' times.


def _files(package: Path) -> Iterator[tuple[str, bytes]]:
    """anyio gets its own typing_extensions: the image's comes first on a worker's path, and may be old."""
    if package.name == "pip":
        yield SPARE_PIP, _zipped(package)
        return
    is_anyio = package.name == "anyio"
    for file in sorted(package.rglob("*")):
        if file.name.endswith((".py", ".pem", EXTENSION_SUFFIXES[0])):
            content = file.read_bytes()
            if is_anyio:
                content = content.replace(b"from typing_extensions ", b"from anyio._typing_extensions ")
            yield file.relative_to(package.parent).as_posix(), content
    if is_anyio:
        yield "anyio/_typing_extensions.py", Path(typing_extensions.__file__).read_bytes()


def members(package: Path) -> Iterator[tuple[str, bytes, bool]]:
    """Each file's name, its content, and whether it needs this interpreter's ABI."""
    native = package.name in NATIVE_ONLY
    for name, source in _files(package):
        if (file := Path(name)).suffix == ".py":
            yield name, source, native
            # Another version of Python looks for bytecode under another name.
            cached = file.parent / "__pycache__" / f"{file.stem}.{sys.implementation.cache_tag}.pyc"
            header = importlib.util.MAGIC_NUMBER + _UNCHECKED_HASH + importlib.util.source_hash(source)
            code = compile(source, name, "exec", dont_inherit=True)
            yield cached.as_posix(), header + marshal.dumps(code), native
        else:
            yield name, source, file.suffix not in (".pem", ".zip")


def _zipped(package: Path) -> bytes:
    """One small file, since few pods ever open it."""
    with ZipFile(content := io.BytesIO(), "w", ZIP_DEFLATED, compresslevel=1) as archive:
        for file in sorted(package.rglob("*")):
            if file.is_file() and file.suffix not in (".pyc", ".exe"):
                archive.writestr(file.relative_to(package.parent).as_posix(), file.read_bytes())
    return content.getvalue()


def main(portable_path: str, native_path: str, *packages: str) -> None:
    # Not compressed: inside a cluster, inflating takes longer than sending.
    with ZipFile(portable_path, "w") as portable, ZipFile(native_path, "w") as native:
        for package in packages:
            for name, content, needs_abi in members(Path(package)):
                native.writestr(name, content)
                if not needs_abi:
                    portable.writestr(name, content)


if __name__ == "__main__":
    main(*sys.argv[1:])
