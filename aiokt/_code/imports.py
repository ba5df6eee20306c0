"""Choosing files by what is imported, for a folder that is not a project and may hold anything."""

import ast
import os
import re
import threading
import warnings
from collections.abc import Iterable, Iterator
from importlib.machinery import all_suffixes
from pathlib import Path

from aiokt._code.scan import Scan

# Deploys pack in threads. `catch_warnings` is not safe there, nor is `ast.parse` in early releases of 3.11.
_parsing = threading.Lock()
os.register_at_fork(
    before=_parsing.acquire, after_in_parent=_parsing.release, after_in_child=_parsing.release
)


def add_imported(scan: Scan, import_paths: list[str], modules: Iterable[str]) -> None:
    """Add those of `modules` that are here, and whatever the scan's files import, and so on."""
    bases = ["" if path == "." else f"{path}/" for path in import_paths]
    finder = _Finder(scan, bases)
    for module in modules:
        finder.add(module)
    read: set[str] = set()
    while unread := scan.files.keys() - read:
        read |= unread
        for path in unread:
            if path.endswith(".py"):
                finder.follow(path)


class _Finder:
    def __init__(self, scan: Scan, bases: list[str]) -> None:
        self._scan = scan
        self._bases = bases
        self._packages: list[str] = []  # added whole
        names = {name.partition(".")[0] for base in bases for name in _names_in(scan.root / base)}
        self._unsent = set(filter(str.isidentifier, names))

    def add(self, module: str) -> None:
        names = module.split(".")
        if not all(name.isidentifier() or name == "*" for name in names):
            return
        for base in self._bases:
            if names[0] not in self._unsent or self._add_from(base, names):
                return

    def follow(self, path: str) -> None:
        try:
            source = (self._scan.root / path).read_bytes()
        except OSError:
            return  # hashing reports it
        # Parsing is slow, and most files of a package name nothing outside it.
        if path.startswith(tuple(self._packages)) and not self._mentions_unsent(source):
            return
        for level, module in _imports(source):
            if not level:
                self.add(module)
            elif level <= len(parts := path.split("/")):
                self._add_from("".join(f"{part}/" for part in parts[:-level]), module.split("."))

    def _mentions_unsent(self, source: bytes) -> bool:
        return bool(self._unsent) and not self._unsent.isdisjoint(re.findall(r"\w+", os.fsdecode(source)))

    def _add_from(self, base: str, names: list[str]) -> bool:
        for depth, name in enumerate(filter(None, names)):
            if self._add_module(base + name):
                if depth == 0 and base in self._bases:
                    self._unsent.discard(name)
                return True
            base += f"{name}/"  # a namespace package, perhaps, of which only the named parts go
        return False

    def _add_module(self, stem: str) -> bool:
        if f"{stem}/".startswith(tuple(self._packages)):
            return True
        if os.path.isfile(f"{self._scan.root}/{stem}/__init__.py"):
            self._packages.append(f"{stem}/")
            self._scan.add_tree(f"{stem}/")
            return True
        for path in (stem + suffix for suffix in all_suffixes()):
            if os.path.isfile(self._scan.root / path):
                if not self._scan.ignores(path):
                    self._scan.add_file(path)
                return True
        return False


def _names_in(directory: Path) -> list[str]:
    try:
        return os.listdir(directory)
    except OSError:
        return []


def parse_source(source: bytes) -> ast.Module:
    """The syntax tree, or an empty one: a broken file is for its importer to report."""
    try:
        with _parsing, warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        return ast.Module([], [])


def _imports(source: bytes) -> Iterator[tuple[int, str]]:
    """Each name that may be a module, with its number of leading dots."""
    for node in ast.walk(parse_source(source)):
        if isinstance(node, ast.Import):
            yield from ((0, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((node.level, f"{node.module or ''}.{alias.name}") for alias in node.names)
