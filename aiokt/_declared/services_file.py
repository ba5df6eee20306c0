"""The services file: reading it, and checking all of it before anything is deployed."""

import contextlib
import graphlib
import inspect
import shlex
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from aiokt._client.handles import handle_on
from aiokt._client.handles.app import App
from aiokt._client.options import codec_name
from aiokt._client.service import NoTarget, ServiceRef
from aiokt._code import Package
from aiokt._code.project import find_root
from aiokt._config import config
from aiokt._declared import document, targets
from aiokt._declared.document import Reference, YamlEntry, suggestion
from aiokt._declared.schedules import declared_schedules
from aiokt._declared.sections import SECTIONS, checked, configure
from aiokt._declared.service import Packaged, check_init_args, occurrences, substitute
from aiokt._names import service_name
from aiokt._resources import values
from aiokt._resources.compute import Compute
from aiokt._targets import target_of
from aiokt.wire.storage.blobs import digest_of
from aiokt.wire.storage.manifest import pack_manifest, parse_manifest

FORMAT_VERSION = "1"

_KINDS = ("fn", "cls", "asgi", "app", "pool")
_ONLY_FOR = {
    "init_args": ("cls",),
    "keep_state": ("cls",),
    "serialization": ("fn", "cls", "pool"),
    "schedules": ("fn", "cls"),
    "port": ("app",),
    "health_check": ("app",),
}


def is_services_file(path: str) -> bool:
    return path.lower().endswith((".yaml", ".yml"))


@dataclass(frozen=True)
class _Declaration:
    entry: YamlEntry
    kind: str
    options: dict[str, YamlEntry]

    @property
    def init_args(self) -> dict[str, Any] | None:
        entry = self.options.get("init_args")
        return {name: item.value() for name, item in entry.mapping().items()} if entry else None


class ServicesFile:
    """Making one checks the file's outline and references, and runs none of the user's code."""

    def __init__(self, path: Path) -> None:
        root = document.read(path)
        self._path = path.resolve()
        # A later format may have keys that we do not know, so its version is what to complain of.
        for key, version in root.mapping().items():
            if key.lower() == "version" and version.text() != FORMAT_VERSION:
                raise version.mistake(f"this aiokt reads version {FORMAT_VERSION}, not {version.text()}")
        top = root.options(("version", "name", "services"))
        if "services" not in top:
            raise root.mistake("there are no services; to declare none, write 'services: {}'")
        name = top["name"].text() if "name" in top else self._default_name()
        self.owner = ":".join(filter(None, [config.prefix or config.username, name]))
        self._declared: dict[str, _Declaration] = {}
        for typed, entry in top["services"].mapping().items():
            if (name := checked(entry, service_name, typed)) in self._declared:
                raise entry.mistake(f"this and {self._declared[name].entry.place} are both named {name}")
            self._declared[name] = _outline(entry)
        self._needs = {name: self._needs_of(each) for name, each in self._declared.items()}
        self._order = self._needed_first()
        self._services: dict[str, ServiceRef] = {}

    @property
    def names(self) -> list[str]:
        return list(self._declared)

    def services(self) -> list[Packaged]:
        """Import, check and package every service."""
        with contextlib.chdir(self._path.parent):
            computes = {name: configure(Compute(), each.options) for name, each in self._declared.items()}
            packaged = {name: self._package(name, computes[name]) for name in self._order}
        return [packaged[name] for name in self._declared]

    def _default_name(self) -> str:
        """The same in every checkout of a project."""
        project = find_root(self._path.parent) or self._path.parent
        return str(self._path.relative_to(project.parent))

    def _needs_of(self, declared: _Declaration) -> frozenset[str]:
        references = occurrences(declared.init_args, Reference)
        for reference in references:
            if not reference.name.strip() or service_name(reference.name) not in self._declared:
                typed = [each.entry.place.removeprefix("services.") for each in self._declared.values()]
                problem = f"this file has no service {reference.name!r}{suggestion(reference.name, typed)}"
                raise replace(declared.options["init_args"], line=reference.line).mistake(problem)
        return frozenset(service_name(reference.name) for reference in references)

    def _needed_first(self) -> list[str]:
        graph = {name: sorted(needs) for name, needs in self._needs.items()}
        try:
            return list(graphlib.TopologicalSorter(graph).static_order())
        except graphlib.CycleError as error:
            cycle = error.args[1][::-1]
            problem = f"services refer to one another in a cycle: {' -> '.join(cycle)}"
            way_out = "look one of them up when it is needed, with from_name"
            raise self._declared[cycle[0]].options["init_args"].mistake(f"{problem}; {way_out}") from None

    def _package(self, name: str, compute: Compute) -> Packaged:
        declared = self._declared[name]
        codec = "msgpack"
        if entry := declared.options.get("serialization"):
            codec = checked(entry, codec_name, "serialization", entry.text())
        init_args = substitute(declared.init_args, Reference, self._handle)
        with contextlib.ExitStack() as imports:
            target = checked(declared.options[declared.kind], _target, declared, imports)
            if declared.kind == "cls":
                checked(declared.options.get("init_args", declared.entry), check_init_args, target, init_args)
            service = self._services[name] = ServiceRef(
                declared.kind, target, name, None, (), codec, exact=True
            )
            packaged = checked(declared.entry, Packaged.of, service, compute, init_args)
            schedules = declared_schedules(declared.options.get("schedules"), target, codec)
        package = self._without_this_file(packaged.package)
        if entry := declared.options.get("keep_state"):
            packaged = replace(packaged, keep_state=checked(entry, values.flag, entry.value(), "keep_state"))
        return replace(
            packaged, package=package, needs=self._needs[name], owner=self.owner, schedules=schedules
        )

    def _handle(self, reference: Reference) -> object:
        """It names no revision, so redeploying that service changes nothing for those that hold it."""
        return handle_on(self._services[service_name(reference.name)], reference.awaitable)

    def _without_this_file(self, packaged: Package) -> Package:
        """Otherwise an edit to one service's lines would change the code of them all."""
        old = packaged.code.manifest
        if not (old and packaged.root and isinstance(manifest := packaged.blobs[old], bytes)):
            return packaged
        kept = [entry for entry in parse_manifest(manifest) if packaged.root / entry.path != self._path]
        digest = digest_of(manifest := pack_manifest(kept))
        blobs = {key: blob for key, blob in packaged.blobs.items() if key != old} | {digest: manifest}
        return replace(packaged, code=replace(packaged.code, manifest=digest), blobs=blobs)


def _outline(entry: YamlEntry) -> _Declaration:
    options = entry.options((*_KINDS, *_ONLY_FOR, *SECTIONS))
    kinds = [kind for kind in _KINDS if kind in options]
    if len(kinds) != 1:
        raise entry.mistake(f"needs exactly one of {', '.join(_KINDS)}, as in 'fn: models.py:embed'")
    for key, allowed in _ONLY_FOR.items():
        if key in options and kinds[0] not in allowed:
            raise options[key].mistake(f"goes only with {' or '.join(allowed)}, not with {kinds[0]}")
    return _Declaration(entry, kinds[0], options)


def _target(declared: _Declaration, imports: contextlib.ExitStack) -> Any:
    kind = declared.kind
    if kind == "app":
        return _command(declared.options)
    if kind == "pool":
        if declared.options[kind].value() is not True:
            raise ValueError("must be true: a pool has no target of its own")
        return NoTarget()
    where, name = targets.split(declared.options[kind].text())
    if not (where and name):
        raise ValueError(f"must be a file or module and a name, as in {where or 'models.py'}:NAME")
    target = target_of(targets.find(imports.enter_context(targets.imported(where)), name, where))
    if not callable(target):
        raise ValueError(f"{name} is a {type(target).__name__}, which cannot be called")
    if inspect.isclass(target) != (kind == "cls"):
        raise ValueError(f"{name} is {'not a class; use fn' if kind == 'cls' else 'a class; use cls'}")
    return target


def _command(options: dict[str, YamlEntry]) -> Any:
    app, port, health_check = options["app"], options.get("port"), options.get("health_check")
    words = [item.text() for item in app.items()] if app.is_list else shlex.split(app.text())
    if port and not port.text().isdecimal():
        raise port.mistake(f"must be a number, not {port.text()!r}")
    number = int(port.text()) if port else None
    handle = App(words, None, number, health_check.text() if health_check else None)
    return handle._service.target
