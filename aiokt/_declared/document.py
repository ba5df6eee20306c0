"""YAML that remembers its lines, so that every complaint can name one."""

import difflib
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from aiokt._yaml_text import BLANKS_BEFORE_WORDS, UnreadableLine, yaml_text

MAX_BYTES = 1 << 20
_MERGE = "tag:yaml.org,2002:merge"
_REFERENCE_TAGS = {"!service": True, "!blocking_service": False}


class Mistake(ValueError):
    """Something wrong in the file, with its place."""


@dataclass(frozen=True)
class Reference:
    """Stands for a handle on another service."""

    name: str
    awaitable: bool
    line: int


class _Loader(yaml.SafeLoader):
    def construct_reference(self, node: Any) -> Reference:
        return Reference(str(self.construct_scalar(node)), _REFERENCE_TAGS[node.tag], _line(node))

    def refuse_tag(self, node: yaml.Node) -> None:
        problem = f"there is no tag {node.tag}{suggestion(node.tag, _REFERENCE_TAGS)}"
        raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


for _tag in _REFERENCE_TAGS:
    _Loader.add_constructor(_tag, _Loader.construct_reference)
_Loader.add_constructor(None, _Loader.refuse_tag)
# PyYAML follows YAML 1.1, in which 1e-3 is text.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+0123456789.")
)


@dataclass(frozen=True)
class YamlEntry:
    """A value in the file. `place` is its keys, such as "services.embed.compute"."""

    file: str
    place: str
    line: int
    node: yaml.Node

    def mistake(self, problem: str) -> Mistake:
        return Mistake(f"{self.file}, line {self.line}: {self.place}{': ' * bool(self.place)}{problem}")

    @property
    def is_empty(self) -> bool:
        return self.node.tag.endswith(":null")

    @property
    def is_list(self) -> bool:
        return isinstance(self.node, yaml.SequenceNode)

    @property
    def is_mapping(self) -> bool:
        return isinstance(self.node, yaml.MappingNode)

    def value(self) -> Any:
        with _naming_lines(self.file):
            try:
                return _Loader("").construct_object(self.node, deep=True)
            except ValueError as error:  # such as the date 2026-02-31
                raise self.mistake(f"{error}; put it in quotes if it is text") from None

    def text(self) -> str:
        """As it was typed, so that `no` is not False, nor `3.10` the number 3.1."""
        if not isinstance(self.node, yaml.ScalarNode) or self.node.tag.startswith("!"):
            raise self.mistake("must be text")
        return str(self.node.value)

    def items(self) -> list["YamlEntry"]:
        """The items of a list. Anything else counts as a list of one."""
        if not self.is_list:
            return [] if self.is_empty else [self]
        return [YamlEntry(self.file, self.place, _line(node), node) for node in self.node.value]

    def mapping(self) -> dict[str, "YamlEntry"]:
        if not (self.is_mapping or self.is_empty):
            raise self.mistake("must be lines of 'key: value'")
        pairs = [] if self.is_empty else self.node.value
        merged = [self._child("", key, node) for key, node in pairs if key.tag == _MERGE]
        entries: dict[str, YamlEntry] = {}
        for source in reversed([item for entry in merged for item in entry.items()]):
            entries |= source.mapping()
        for key, node in pairs:
            if key.tag != _MERGE:
                name = self._child("", key, key).text()
                entries[name] = self._child(name, key, node)
        return entries

    def options(self, known: Collection[str]) -> dict[str, "YamlEntry"]:
        """A mapping with keys of ours, in any letter case. Empty values and keys like x-base are left out."""
        entries: dict[str, YamlEntry] = {}
        for typed, entry in self.mapping().items():
            if (key := typed.lower().replace("-", "_")).startswith("x_"):
                continue
            if key not in known:
                raise entry.mistake(f"there is no key {typed!r} here{suggestion(key, known)}")
            if key in entries:
                raise entry.mistake(f"{key} is set twice; keep one")
            entries[key] = entry
        return {key: entry for key, entry in entries.items() if not entry.is_empty}

    def _child(self, name: str, key: yaml.Node, node: yaml.Node) -> "YamlEntry":
        return YamlEntry(self.file, f"{self.place}.{name}".strip("."), _line(key), node)


def read(file: Path) -> YamlEntry:
    with file.open("rb") as stream:
        data = stream.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise Mistake(f"{file} is over the limit of {MAX_BYTES >> 20} MiB for a services file")
    with _naming_lines(str(file)):
        try:
            text = yaml_text(data, BLANKS_BEFORE_WORDS)
        except UnreadableLine as error:
            raise Mistake(f"{file}, {error}") from None
    return parse(text, str(file))


def parse(text: str, file: str) -> YamlEntry:
    try:
        with _naming_lines(file):
            node = yaml.compose(text, _Loader)
            if node is None:
                raise Mistake(f"{file} is empty")
            _check(node, set(), set())
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise Mistake(f"{file}, line {line}: unreadable character; save the file as UTF-8") from None
    except RecursionError:
        raise Mistake(f"{file} is nested too deeply") from None
    return YamlEntry(file, "", _line(node), node)


def suggestion(typed: str, known: Collection[str]) -> str:
    return "".join(f"; did you mean {name!r}?" for name in difflib.get_close_matches(typed, known, 1, 0))


def _line(node: yaml.Node) -> int:
    return int(node.start_mark.line) + 1


def _check(node: yaml.Node, above: set[int], seen: set[int]) -> None:
    """PyYAML lets the last of two equal keys win, and lets a value contain itself."""
    if id(node) in above:
        raise yaml.MarkedYAMLError(problem="this value contains itself", problem_mark=node.start_mark)
    if id(node) in seen or isinstance(node, yaml.ScalarNode):
        return
    seen.add(id(node))
    children = node.value
    if isinstance(node, yaml.MappingNode):
        children, keys = [value for _, value in node.value], set()
        for key, _ in node.value:
            if str(key.value) in keys:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is set twice", problem_mark=key.start_mark)
            keys.add(str(key.value))
    for child in children:
        _check(child, above | {id(node)}, seen)


@contextmanager
def _naming_lines(file: str) -> Iterator[None]:
    # PyYAML's own messages take several lines, and quote text that may be secret.
    try:
        yield
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        start = error.context_mark
        context = f" ({error.context} from line {start.line + 1})" if start else ""
        raise Mistake(f"{file}, line {mark.line + 1 if mark else 1}: {error.problem}{context}") from None
