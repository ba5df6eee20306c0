"""How a worker can get at an object: by importing its name, or only from a pickle."""

import ast
import functools
import inspect
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from aiokt._code.imports import parse_source
from aiokt._code.project import import_root, is_installed, namespace_of, own_modules
from aiokt._targets import target_of
from aiokt.wire.hooks import PICKLED_MAIN


class Source(NamedTuple):
    """A module of the user's own."""

    file: Path
    import_root: Path
    module: str | None  # None if `import` cannot find it
    is_script: bool


class Location(NamedTuple):
    name: str
    source: Source | None  # None if it is installed, or has no file
    module: str | None = None
    qualname: str | None = None  # None if it has to be pickled


def locate(obj: object, *, search: bool) -> Location:
    """`search` also looks for a variable that holds `obj`, as an instance has no name of its own."""
    inner = obj
    while isinstance(inner, functools.partial):
        inner = target_of(inner.func)
    name = str(getattr(inner, "__name__", None) or ("app" if search else type(inner).__name__)).strip("<>")
    module = str(getattr(inner, "__module__", None))
    qualname = getattr(obj, "__qualname__", None)
    if isinstance(qualname, str) and _is_importable(obj, module, qualname):
        return Location(name, _source_of(module), module, qualname)
    if search:
        for holder, variable in _holders(obj):
            if _is_importable(obj, holder, variable):
                return Location(variable, _source_of(holder), holder, variable)
    return Location(name, _source_of(module) or _source_of("__main__"))


def source_of_script(file: str) -> Source:
    path = Path(file).resolve()  # as Python does for sys.path[0]
    return Source(path, path.parent, None, is_script=True)


def caller_directory() -> Path:
    """Where the running program imports from."""
    script = _source_of("__main__")
    return script.import_root if script else Path.cwd()


def importable_script() -> tuple[Source, set[str]] | None:
    """The running script and what importing it defines, if it has a guard that makes that safe."""
    script = _source_of("__main__")
    if script is None or not (guards := _guards(script)):
        return None
    guarded = {name for guard in guards for name in _bound(guard.body)}
    return script, set(_bound(_statements(script))) - guarded


def _source_of(name: str) -> Source | None:
    namespace = namespace_of(sys.modules.get(name))
    file = namespace.get("__file__")
    if not isinstance(file, str) or not os.path.isfile(file) or is_installed(file := os.path.abspath(file)):
        return None
    module = real_name(name)
    if module is None or (place := import_root(module, file)) is None:
        return source_of_script(file)
    root = Path(place).resolve()
    return Source(root / os.path.relpath(file, place), root, module, is_script=module != name)


def real_name(module: str) -> str | None:
    """The name to import a module by: `__main__` has one only under `python -m`."""
    if module != "__main__":
        return module
    name = getattr(namespace_of(sys.modules.get(module)).get("__spec__"), "name", None)
    return None if name in ("__main__", PICKLED_MAIN) else name


def _is_importable(obj: object, module: str, qualname: str) -> bool:
    found: object = sys.modules.get(module)
    for attribute in qualname.split("."):
        found = target_of(getattr(found, attribute, None))
    if found is not obj:
        return False
    if (source := _source_of(module)) is None:
        return bool(real_name(module) and namespace_of(sys.modules[module]).get("__spec__"))
    if module != "__main__":
        return True
    # What only the guard defines is not there when a worker imports the script.
    return qualname.partition(".")[0] not in {
        name for guard in _guards(source) for name in _bound(guard.body)
    }


def _holders(obj: object) -> Iterator[tuple[str, str]]:
    """Module-level variables that hold `obj`. Modules that finished later come first, since they may
    have added to it (routes, say) and importing them brings in the others."""
    main = _source_of("__main__")
    holders = [name for name, _, _ in own_modules() if name not in ("__main__", "__mp_main__")]
    for name in ["__main__"] * bool(main and _guards(main)) + holders[::-1]:
        for variable, value in namespace_of(sys.modules.get(name)).copy().items():
            if value is obj or (_is_handle(value) and target_of(value) is obj):
                yield name, variable


def _is_handle(value: object) -> bool:
    # Plain getattr would run the code of every proxy object in the program.
    return inspect.getattr_static(value, "__aiokt_target__", None) is not None


def _statements(script: Source) -> list[ast.stmt]:
    try:
        return parse_source(script.file.read_bytes()).body
    except OSError:
        return []


def _guards(script: Source) -> list[ast.If]:
    nodes = _statements(script)
    return [node for node in nodes if isinstance(node, ast.If) and "'__main__'" in ast.unparse(node.test)]


def _bound(nodes: list[ast.stmt] | Iterator[ast.AST]) -> Iterator[str]:
    for node in nodes:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.alias):
            yield node.asname or node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        else:
            yield from _bound(ast.iter_child_nodes(node))
