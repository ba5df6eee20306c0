"""Saying why a module or a file that a service lacks was not sent."""

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.machinery import all_suffixes
from pathlib import Path

from aiokt._code.ignore import Rules
from aiokt._code.scan import Scan

_MODULE = re.compile(r"No module named '([\w.]+)'")
_MEMBER = re.compile(r"cannot import name '(\w+)' from (?:partially initialized module )?'([\w.]+)'")
_FILE = re.compile(r"No such file or directory: '([^']+)'|(\S+) not found\.")  # the second is NumPy's


@dataclass(frozen=True)
class Omissions:
    root: Path
    import_paths: list[str]
    ignored: dict[str, Rules]  # a directory has a trailing slash, and stands for all in it
    unsent: frozenset[str]  # beside a script that has no project

    @classmethod
    def of(cls, scan: Scan, import_paths: list[str]) -> "Omissions":
        unsent: set[str] = set()
        if not scan.is_whole:
            with contextlib.suppress(OSError), os.scandir(scan.root) as entries:
                unsent = {entry.name + "/" * entry.is_dir() for entry in entries}
            unsent -= {"".join(path.partition("/")[:2]) for path in scan.files}
        return cls(scan.root, import_paths, scan.ignored, frozenset(unsent))

    def explain(self, message: str) -> str | None:
        """A sentence to add to an error's message, if that is about something left out. Reads no file."""
        for wanted in self._wanted(message):
            path = ""
            for name in re.findall(r"[^/]+/?", wanted):
                path += name
                if (rules := self.ignored.get(path)) and (found := rules.ignore_file_for(path, name)):
                    base, file, rule = found
                    return (
                        f"{path} was not sent, since {self.root / base / file} has the rule {rule!r}. "
                        f"To send it, add the line '!{path[len(base) :]}' to {self.root / base / '.ktignore'}"
                    )
                if path in self.unsent:
                    return (
                        f"{path} was not sent, since {self.root} is no project, and only what is imported "
                        "goes. To send the whole folder, add an empty requirements.txt to it"
                    )
        return None

    def _wanted(self, message: str) -> Iterator[str]:
        members = (f"{package}.{name}" for name, package in _MEMBER.findall(message))
        for module in (*_MODULE.findall(message), *members):
            for base in self.import_paths:
                stem = os.path.normpath(f"{base}/{module.replace('.', '/')}")
                yield from (stem + ending for ending in ("/", *all_suffixes()))
        for found in _FILE.findall(message):
            parts = os.path.normpath("".join(found)).split("/")
            # An absolute path leads into the pod's copy of the project, wherever that is.
            for start in range(1, len(parts)) if not parts[0] else (0,):
                yield from ("/".join(parts[start:]) + ending for ending in ("", "/"))
