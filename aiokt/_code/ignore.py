"""Which files stay behind: patterns in git's syntax, and how several lists of them rank.

A list is compiled into two expressions, so a file costs about the same however long the list is.
"""

import functools
import re
import shlex
from collections.abc import Iterable
from typing import NamedTuple

from aiokt._text import decode_text

_TOKEN = re.compile(r"\\.|\*+|\[[!^]?+\]?+(?:\[:\w+:\]|\\.|[^\]])*\]|.", re.DOTALL)
_CLASS_MEMBER = re.compile(r"\[:(\w+):\]|\\?(.)(?:-\\?(.))?", re.DOTALL)
_POSIX_CLASSES = {
    "alnum": "a-zA-Z0-9",
    "alpha": "a-zA-Z",
    "blank": r" \t",
    "digit": "0-9",
    "lower": "a-z",
    "space": r"\s",
    "upper": "A-Z",
    "xdigit": "0-9a-fA-F",
}
_ANY_DIRECTORIES = "(?:[^/]+/)*"


class Patterns:
    """One list, in which the last match wins. A directory is given with a trailing slash."""

    def __init__(self, lines: Iterable[str]) -> None:
        self._excludes: list[bool] = []
        self._lines: list[str] = []
        by_name: dict[int, str] = {}
        by_path: dict[int, str] = {}
        ways_in = []
        for line in lines:
            pattern = line.removeprefix("!")
            if line.startswith("#") or not pattern.strip("/"):
                continue
            anchored = "/" in pattern.rstrip("/")
            steps = [_step(name) for name in pattern.strip("/").split("/")]
            last = steps[-1] + "[^/]+" if steps[-1] == _ANY_DIRECTORIES else steps[-1].removesuffix("/")
            expression = "".join(steps[:-1]) + last + ("/" if pattern.endswith("/") else "/?")
            (by_path if anchored else by_name)[len(self._excludes)] = expression
            self._excludes.append(pattern == line)
            self._lines.append(line)
            if pattern != line and anchored and steps[0] != _ANY_DIRECTORIES:
                ways_in += ["".join(steps[:depth]) for depth in range(1, len(steps))]
        self._by_name, self._by_path = _Alternatives(by_name), _Alternatives(by_path)
        self._ways_in = _Alternatives(dict(enumerate(ways_in)))

    def excludes(self, path: str, name: str) -> bool | None:
        """None if no pattern matches."""
        if not (self._by_name.match(name) or self._by_path.match(path)):  # as for most files
            return None
        rank = max(self._by_name.highest(name), self._by_path.highest(path))
        return self._excludes[rank] if rank >= 0 else None

    def rule_for(self, path: str, name: str) -> str | None:
        """The line that decides, as it was written."""
        rank = max(self._by_name.highest(name), self._by_path.highest(path))
        return self._lines[rank] if rank >= 0 else None

    def includes_below(self, directory: str) -> bool:
        """Whether a `!` pattern spells a path through that directory."""
        return self._ways_in.highest(directory) >= 0


class _Alternatives:
    def __init__(self, ranked: dict[int, str]) -> None:
        self._ranks = sorted(ranked, reverse=True)
        self.match = re.compile("|".join(f"{ranked[rank]}()" for rank in self._ranks) or "(?!)").fullmatch

    def highest(self, text: str) -> int:
        match = self.match(text)
        return self._ranks[match.lastindex - 1] if match and match.lastindex else -1


def _step(name: str) -> str:
    if name == "**":
        return _ANY_DIRECTORIES
    # A name is never empty, or `a/*` would match the directory `a/` itself.
    return ("".join(map(_token, _TOKEN.findall(name))) if name.strip("*") else "[^/]+") + "/"


def _token(token: str) -> str:
    if token[0] == "*":
        return "[^/]*"
    if token == "?":
        return "[^/]"
    if token[0] == "[" and len(token) > 1:
        negated = token[1] in "!^"
        members = "".join(map(_class_member, _CLASS_MEMBER.finditer(token[1 + negated : -1])))
        return f"[^/{members}]" if negated else rf"(?!/)[/{members}]"
    return re.escape(token[-1])


def _class_member(match: re.Match[str]) -> str:
    name, low, high = match.groups()
    if name:
        return _POSIX_CLASSES.get(name, "")
    return f"{re.escape(low)}-{re.escape(high)}" if high and low <= high else re.escape(low)


@functools.lru_cache(maxsize=256)
def parse_ignore_file(data: bytes) -> Patterns:
    lines = decode_text(data, lossy=True).split("\n")
    return Patterns(re.sub(r"(?<!\\)\s+$", "", line) for line in lines)


def parse_filter_options(options: str) -> Patterns:
    """rsync's `--include` and `--exclude`, of which the first match wins."""
    lines = []
    words = iter(shlex.split(options))
    for word in words:
        option, _, pattern = word.partition("=")
        if option not in ("--include", "--exclude") or not (pattern := pattern or next(words, "")):
            raise ValueError(
                f"the filter {word!r} is not supported: use --include=PATTERN or --exclude=PATTERN"
            )
        sign = "!" if option == "--include" else "\\" if pattern[0] in "!#" else ""
        for each in (pattern[:-3], pattern[:-1]) if pattern.endswith("/***") else (pattern,):
            floating = "/" in each.rstrip("/") and not each.startswith("/")
            lines.append(sign + f"**/{each}" if floating else sign + each)
    return Patterns(reversed(lines))


_Scoped = tuple[tuple[str, Patterns], ...]  # each list with the directory it is for, the deepest first


class Rules(NamedTuple):
    """The lists in force in one directory, the strongest first."""

    defaults: _Scoped = ()  # first, or the common `!*/` would send .git
    filters: _Scoped = ()
    ktignore: _Scoped = ()
    gitignore: _Scoped = ()

    def excludes(self, path: str, name: str) -> bool | None:
        for lists in self:
            for base, patterns in lists:
                if (verdict := patterns.excludes(path[len(base) :], name)) is not None:
                    return verdict
        return None

    def ignore_file_for(self, path: str, name: str) -> tuple[str, str, str] | None:
        """The directory, name and line of the ignore file that leaves a path out, if it is one that does."""
        for file, lists in zip((None, None, ".ktignore", ".gitignore"), self, strict=True):
            for base, patterns in lists:
                if rule := patterns.rule_for(path[len(base) :], name):
                    return (base, file, rule) if file else None
        return None

    def includes_below(self, directory: str) -> bool:
        """Unlike git, .ktignore can take a file back out of an ignored directory."""
        return any(patterns.includes_below(directory[len(base) :]) for base, patterns in self.ktignore)

    def with_file(self, name: str, base: str, data: bytes) -> "Rules":
        added = ((base, parse_ignore_file(data)),)
        if name == ".ktignore":
            return self._replace(ktignore=added + self.ktignore)
        return self._replace(gitignore=added + self.gitignore)


DEFAULTS = (("", Patterns([".git", ".venv", "__pycache__", "*.pyc", ".DS_Store"])),)
