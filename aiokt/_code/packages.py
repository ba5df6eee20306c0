"""Putting together what a deploy sends: the target, the manifest and the files."""

import contextlib
import json
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal
from warnings import warn

from aiokt._code.arguments import pack_arguments
from aiokt._code.by_path import modules_by_path
from aiokt._code.hashes import hash_files
from aiokt._code.imports import add_imported
from aiokt._code.locate import Source, caller_directory, importable_script, locate, real_name
from aiokt._code.omissions import Omissions
from aiokt._code.outer_rules import outer_warnings
from aiokt._code.project import find_root, import_paths, is_shared, is_within, modules_loaded_from
from aiokt._code.scan import Scan, advice
from aiokt._targets import target_of
from aiokt.wire.errors import SerializationError
from aiokt.wire.hooks import MODULES_FILE
from aiokt.wire.schema.spec import Code, Target
from aiokt.wire.storage.blobs import FileSource, digest_of
from aiokt.wire.storage.manifest import Entry, pack_manifest

BIG_PROJECT_BYTES = 100 << 20
BIG_PROJECT_FILES = 20_000

Blobs = dict[str, FileSource | bytes]


@dataclass(frozen=True)
class Package:
    code: Code
    blobs: Blobs = field(default_factory=dict, repr=False)
    root: Path | None = None  # None if no files are sent
    warnings: list[str] = field(default_factory=list)
    left_out: Omissions | None = field(default=None, repr=False)


def package(obj: object, kind: Literal["fn", "cls", "asgi"], *, freeze: bool = False) -> Package:
    """All that a worker needs to load `obj`. With `freeze`, the image has the files already."""
    obj = target_of(obj)
    name, source, module, qualname = locate(obj, search=kind == "asgi")
    target = Target(kind, name, qualname=qualname)
    if module and not source:
        return Package(Code(replace(target, module=real_name(module))))
    blobs: Blobs = {}
    imported = source if qualname else None  # what a worker imports first
    if imported is None:
        pickled, imported = _pickle(obj, freeze)
        source = imported or source
        target = replace(target, pickled=_add(blobs, pickled), python="{}.{}".format(*sys.version_info))
    if imported:
        target = replace(target, module=imported.module)
    start = source.import_root if source else Path.cwd()
    arguments = pack_arguments(as_typed=source is not None and source.is_script)
    argv = _add(blobs, arguments) if arguments else None
    if freeze:
        if imported:
            target = replace(target, module=imported.module or imported.file.stem)
        return Package(Code(target, import_paths=(str(start),), argv=argv), blobs)

    root = find_root(start)
    scan = Scan(root or start)
    paths = import_paths(scan.root, start)
    if source:
        _add_source(scan, source)
    if imported and imported.is_script:
        target = replace(target, script=str(imported.file.relative_to(scan.root)))
    by_path = modules_by_path(scan.root, paths)
    if root:
        scan.add_tree()
    else:
        for path in by_path.values():
            if not scan.ignores(path):
                scan.add_file(path)
        add_imported(scan, paths, modules_loaded_from(scan.root))
    if by_path := {name: path for name, path in by_path.items() if path in scan.files}:
        listed = {"version": 1, "modules": by_path, "target": module if module in by_path else None}
        scan.add_made(MODULES_FILE, json.dumps(listed, sort_keys=True).encode())
    return _package(target, scan, paths, blobs, argv)


def package_command(
    command: Sequence[str], *, port: int | None, health_check: str | None, directory: str | Path
) -> Package:
    """The project around `directory`, which is the first import path and where the command runs."""
    start = Path(directory).resolve(strict=True)
    root = find_root(start)
    scan = Scan(root or start)
    named = [
        Path(path).relative_to(scan.root)
        for word in command
        if not os.path.isabs(word)
        and is_within(path := os.path.abspath(start / word), str(scan.root))
        and os.path.isfile(path)
    ]
    scripts = [path for path in named if path.suffix == ".py"]
    paths = list(dict.fromkeys([str(start.relative_to(scan.root)), "."]))
    for file in scripts if root else named:
        scan.add_file(str(file))
    if root or not (scripts or is_shared(start)):
        scan.add_tree()
    else:
        # `python -m tool` and `uvicorn main:app` name modules, not files.
        modules = [word.partition(":")[0] for word in command[1:]]
        add_imported(scan, list(dict.fromkeys([*(str(path.parent) for path in scripts), "."])), modules)
    name = (scripts[0] if scripts else Path(command[0])).stem
    target = Target("app", name, command=tuple(command), port=port, health_check=health_check)
    return _package(target, scan, paths, {})


def package_pool() -> Package:
    """No files. The root keeps its maker's project off the path of a local pool's functions."""
    start = caller_directory()
    return Package(Code(Target("pool", "pool")), root=find_root(start) or start)


def package_path(source: str | Path, filter_options: str | None = None) -> tuple[str, Blobs]:
    """The manifest's digest and the blobs of a directory's contents, or of one file under its name."""
    path = Path(os.path.abspath(Path(source).expanduser()))
    if not (path.is_dir() or path.is_file()):
        raise FileNotFoundError(f"cannot send {path}: there is no such file or directory")
    scan = Scan(path if path.is_dir() else path.parent, filter_options)
    if path.is_dir():
        scan.add_tree()
        for warning in outer_warnings(scan):
            warn(warning, RuntimeWarning, stacklevel=1)
    else:
        scan.add_file(path.name)
    blobs: Blobs = {}
    return _add_snapshot(blobs, scan), blobs


def _pickle(obj: object, freeze: bool) -> tuple[bytes, Source | None]:
    """Also gives the script, if the pickle refers to what that defines."""
    from aiokt.wire.codecs.targets import Script, dump_target, dump_target_with_references

    with contextlib.suppress(SerializationError):
        return dump_target(obj), None
    if (found := importable_script()) is None:
        return dump_target_with_references(obj, None)[0], None
    source, variables = found
    module = (source.module or source.file.stem) if freeze else "__main__"
    data, uses_script = dump_target_with_references(obj, Script(module, variables))
    return data, source if uses_script else None


def _add_source(scan: Scan, source: Source) -> None:
    """The target's file and the packages around it go even if they are ignored."""
    packages = source.file.relative_to(source.import_root).parents[:-1]
    for file in (source.file, *(source.import_root / package / "__init__.py" for package in packages)):
        scan.add_file(str(file.relative_to(scan.root)))


def _package(target: Target, scan: Scan, paths: list[str], blobs: Blobs, argv: str | None = None) -> Package:
    code = Code(target, _add_snapshot(blobs, scan), tuple(paths), argv=argv)
    count, size = len(scan.files), sum(status.st_size for status in scan.files.values())
    warnings = outer_warnings(scan)
    if count > BIG_PROJECT_FILES or size > BIG_PROJECT_BYTES:
        warnings += [
            f"{scan.root} has {count:,} files of {size / 2**20:,.0f} MiB to send. {advice(scan.files)}"
        ]
    return Package(code, blobs, scan.root, warnings, Omissions.of(scan, paths))


def _add_snapshot(blobs: Blobs, scan: Scan) -> str:
    entries = hash_files(scan.root, scan.files)
    prefix = os.path.join(scan.root, "")
    blobs.update({entry.digest: FileSource(prefix + entry.path) for entry in entries})
    entries += [Entry(path, _add(blobs, data), len(data)) for path, data in scan.made.items()]
    return _add(blobs, pack_manifest(entries))


def _add(blobs: Blobs, data: bytes) -> str:
    blobs[digest := digest_of(data)] = data
    return digest
