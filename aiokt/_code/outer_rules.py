"""Files that are sent although git ignores them, by a rule from outside the project's root."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from aiokt._code.ignore import Patterns, parse_ignore_file
from aiokt._code.project import is_shared
from aiokt._code.scan import Scan

_SHOWN = 5


def outer_warnings(scan: Scan) -> list[str]:
    lists = list(_outer_lists(scan.root)) if scan.reads_ignore_files else []
    verdicts: dict[str, tuple[Path, str] | None] = {}
    for file in scan.files if lists else ():
        path = ""
        for name in re.findall(r"[^/]+/?", file):
            path += name
            if path not in verdicts:
                rule = _rule_against(lists, path, name)
                verdicts[path] = None if rule is None or scan.has_rule_for(path) else rule
            if verdicts[path]:
                break
    by_file: dict[Path, list[str]] = {}
    for path, rule in sorted(verdicts.items()):
        if rule:
            by_file.setdefault(rule[0], []).append(f"{path} (by the rule {rule[1]!r})")
    return [
        f"sending {_first_of(paths)}, which {source} ignores, since only the ignore files within {scan.root} "
        f"apply. To leave one out, list it in {scan.root / '.ktignore'}; to keep it, put a '!' before it."
        for source, paths in by_file.items()
    ]


def _first_of(paths: list[str]) -> str:
    return ", ".join(paths[:_SHOWN]) + (f" and {len(paths) - _SHOWN:,} more" if paths[_SHOWN:] else "")


def _rule_against(lists: list[tuple[Path, str, Patterns]], path: str, name: str) -> tuple[Path, str] | None:
    for source, prefix, patterns in lists:
        if rule := patterns.rule_for(prefix + path, name):
            return None if rule.startswith("!") else (source, rule)
    return None


def _outer_lists(root: Path) -> Iterator[tuple[Path, str, Patterns]]:
    """Each list, the strongest first, with its file and the root as a path from where the list applies."""
    for source, directory in _outer_files(root):
        try:
            patterns = parse_ignore_file(source.read_bytes())
        except OSError:
            continue
        yield source, "".join(f"{part}/" for part in root.relative_to(directory).parts), patterns


def _outer_files(root: Path) -> Iterator[tuple[Path, Path]]:
    for directory in (root, *root.parents):
        if is_shared(directory):
            return
        if directory != root:
            yield from ((directory / name, directory) for name in (".ktignore", ".gitignore"))
        if os.path.exists(directory / ".git"):
            yield directory / ".git/info/exclude", directory
            yield _global_file(), directory
            return


def _global_file() -> Path:
    settings = Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "git")
    for file in (os.path.expanduser("~/.gitconfig"), settings / "config"):
        try:
            text = os.fsdecode(Path(file).read_bytes())
        except OSError:
            continue
        if named := re.search(r'(?im)^\s*excludesfile\s*=\s*"?([^"\r\n#;]+)', text):
            return Path(os.path.expanduser(named[1].strip()))
    return settings / "ignore"
