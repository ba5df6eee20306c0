"""Walking a directory for the files to send."""

import os
import re
import stat
from pathlib import Path

from aiokt._code.ignore import DEFAULTS, Rules, parse_filter_options
from aiokt._code.project import is_within
from aiokt._config import config
from aiokt.wire.errors import Error, LimitExceeded
from aiokt.wire.storage.manifest import check_limits

Files = dict[str, os.stat_result]  # by path relative to the root

_ENVIRONMENT_MARKERS = frozenset({"pyvenv.cfg", "conda-meta"})
_ENVIRONMENT_PARTS = _ENVIRONMENT_MARKERS | {"bin", "include", "lib", "lib64", "share"}


class Scan:
    """Gathers regular files under `root` in `files`, following symbolic links."""

    def __init__(self, root: Path, filter_options: str | None = None) -> None:
        self.root = root
        self._prefix = os.path.join(root, "")
        self.files: Files = {}
        self.made: dict[str, bytes] = {}  # files that are in the snapshot only
        self.ignored: dict[str, Rules] = {}  # what was met and left out, with the rules in force there
        self.is_whole = False  # whether all of the root was walked
        self._total_bytes = 0
        self._home = os.path.realpath(config.home)
        replacement = os.environ.get("KT_RSYNC_FILTERS", "")
        options = f"{filter_options or ''} {replacement}".strip()
        self._rules = Rules(
            filters=(("", parse_filter_options(options)),) if options else (),
            defaults=() if replacement else DEFAULTS,
        )
        self._ignore_files = () if replacement else (".gitignore", ".ktignore")
        self.reads_ignore_files = not replacement

    def add_tree(self, directory: str = "") -> None:
        """Add what is not ignored in `directory`: the root, or a path under it with a trailing slash."""
        self.is_whole |= not directory
        rules, excluded = self._descend(directory)
        self._walk(directory, rules, (os.path.realpath(self.root / directory),), excluded=excluded)

    def ignores(self, path: str) -> bool:
        return self._descend(path)[1]

    def has_rule_for(self, path: str) -> bool:
        return self._descend(path)[0].excludes(path, re.findall(r"[^/]+/?", path)[-1]) is not None

    def add_file(self, path: str) -> None:
        """Add a file even if it is ignored."""
        try:
            status = os.stat(self._prefix + path)
        except PermissionError as error:
            raise unreadable(error) from error
        except OSError:
            return  # just deleted, or a link that leads nowhere
        if stat.S_ISREG(status.st_mode) and path not in self.files:
            self.files[path] = status
            self._total_bytes += status.st_size
            try:
                check_limits(len(self.files), self._total_bytes)
            except LimitExceeded as error:
                raise LimitExceeded(f"{self.root} is too big: {error}. {advice(self.files)}") from None

    def add_made(self, path: str, data: bytes) -> None:
        self.files.pop(path, None)  # a service that deploys has the one that it was sent
        self.made[path] = data

    def _descend(self, path: str) -> tuple[Rules, bool]:
        """The rules of the directories above `path`, and whether they leave it out."""
        rules, base, excluded = self._rules, "", False
        for name in re.findall(r"[^/]+/?", path):
            rules = self._rules_in(base, rules)
            base += name
            if (verdict := rules.excludes(base, name)) is not None:
                excluded = verdict
            if verdict:
                self.ignored[base] = rules
        return rules, excluded

    def _walk(self, base: str, rules: Rules, trail: tuple[str, ...], *, excluded: bool) -> None:
        """`trail` has the real path of each directory from the top to this one."""
        entries = self._list(base)
        if not entries.keys().isdisjoint(self._ignore_files):
            rules = self._rules_in(base, rules)
        for name, entry in entries.items():
            is_directory = os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()
            path = f"{base}{name}/" if is_directory else base + name
            verdict = rules.excludes(path, f"{name}/" if is_directory else name)
            left_out = excluded if verdict is None else verdict
            if verdict:
                self.ignored[path] = rules
            if not is_directory:
                if not left_out:
                    self.add_file(path)
            elif not left_out or rules.includes_below(path):
                real = os.path.realpath(entry) if entry.is_symlink() else f"{trail[-1]}/{name}"
                if real != self._home and not any(is_within(visited, real) for visited in trail):
                    self._walk(path, rules, (*trail, real), excluded=left_out)

    def _list(self, base: str) -> dict[str, os.DirEntry[str]]:
        try:
            with os.scandir(f"{self.root}/{base}") as found:
                entries = {entry.name: entry for entry in found}
        except FileNotFoundError:
            return {}
        except OSError as error:
            raise unreadable(error) from error
        if _ENVIRONMENT_MARKERS.isdisjoint(entries):
            return entries
        # `python -m venv .` mixes an environment into the project itself.
        return {} if base else {name: entries[name] for name in entries.keys() - _ENVIRONMENT_PARTS}

    def _rules_in(self, base: str, rules: Rules) -> Rules:
        for name in self._ignore_files:
            if os.path.isfile(path := f"{self.root}/{base}{name}"):
                try:
                    rules = rules.with_file(name, base, Path(path).read_bytes())
                except OSError as error:
                    raise Error(
                        f"cannot read {path}, which says what not to send: {error.strerror}"
                    ) from error
        return rules


def unreadable(error: OSError) -> Error:
    return Error(f"cannot send {error.filename}: {error.strerror}. Make it readable, or list it in .ktignore")


def advice(files: Files) -> str:
    largest = sorted(files, key=lambda path: files[path].st_size, reverse=True)[:5]
    listed = ", ".join(f"{path} ({files[path].st_size / 2**20:,.1f} MiB)" for path in largest)
    return f"The largest files are {listed}. List what is not needed in .ktignore, and keep data on a Volume."
