"""The services in a Python file: those with decorators, one named object, or a script's `kt.app`."""

import ast
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

from aiokt._client.handles.app import App, asgi, declarations
from aiokt._client.handles.cls import cls
from aiokt._client.handles.deployable import Deployable
from aiokt._client.handles.fn import fn
from aiokt._code.imports import parse_source
from aiokt._declared import targets
from aiokt._declared.document import YamlEntry
from aiokt._declared.sections import configure
from aiokt._declared.service import Packaged, check_init_args, occurrences
from aiokt._decorators import Declared, pass_on_prefix
from aiokt._resources.compute import Compute
from aiokt.wire.signatures import signature_of


def services(reference: str, flags: Mapping[str, YamlEntry], name: str | None = None) -> list[Packaged]:
    """Package what FILE or FILE:NAME declares. `flags` are sections that apply on top, and init_args."""
    where, attribute = targets.split(reference)
    with targets.imported(where) as module:
        found = _objects(module, where, attribute)
        if len(found) > 1 and (name or "init_args" in flags):
            raise ValueError(f"--name and --init-args are for one service: choose it with {where}:NAME")
        packaged = [_package(each, flags, name) for each in found]
    names = [service.name for service in packaged]
    if twice := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"{where} has two services named {twice[0]}; give one a name= of its own")
    return packaged


def places(reference: str) -> list[tuple[str, str]]:
    """The namespace and name of each service."""
    where, attribute = targets.split(reference)
    with targets.imported(where) as module:
        handles = map(_handle, _objects(module, where, attribute))
        return [(handle.namespace, handle.service_name) for handle in handles]


def declared_app(script: Path, command: Sequence[str]) -> App[Any] | None:
    """Run a script as far as its call of `kt.app`, if it has one, and give what that made."""
    if not script.is_file():
        raise ValueError(f"there is no file {script}")
    tree = parse_source(script.read_bytes())
    spellings = _spellings_of_app(tree)
    for index, statement in enumerate(tree.body):
        calls = (node for node in ast.walk(statement) if isinstance(node, ast.Call))
        if any(ast.unparse(call.func) in spellings for call in calls):
            with declarations(command) as found:
                targets.run_statements(script, tree.body[: index + 1])
            if not found:
                raise ValueError(f"{script}, line {statement.lineno}: call kt.app at the script's top level")
            return found[-1]
    return None


def _spellings_of_app(tree: ast.Module) -> set[str]:
    spellings = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            spellings |= {f"{each.asname or each.name}.app" for each in node.names if each.name == "aiokt"}
        elif isinstance(node, ast.ImportFrom) and node.module == "aiokt":
            spellings |= {each.asname or each.name for each in node.names if each.name == "app"}
    return spellings


def _objects(module: ModuleType, where: str, attribute: str | None) -> list[Any]:
    if attribute:
        return [targets.find(module, attribute, where)]
    if declared := {id(each): each for each in vars(module).values() if type(each) is Declared}:
        return list(declared.values())
    raise ValueError(
        f"{where} has nothing with @kt.compute(...): add that, or name an object as {where}:NAME"
    )


def _handle(found: Any) -> Any:
    if isinstance(found, Declared):
        return found._handle
    if isinstance(found, Deployable):
        return found
    if not callable(found):
        raise ValueError(f"a service is a function, a class or an ASGI app, not a {type(found).__name__}")
    if _is_asgi(found):
        return asgi(found)
    return cls(found) if inspect.isclass(found) else fn(found)


def _is_asgi(found: Any) -> bool:
    try:
        parameters = list(signature_of(found).parameters)
    except (TypeError, ValueError):
        return False
    return not inspect.isclass(found) and parameters == ["scope", "receive", "send"]


def _package(found: Any, flags: Mapping[str, YamlEntry], name: str | None) -> Packaged:
    try:
        handle = _handle(found)
        if name:
            handle.name = name
        service = handle._service
        init_args = service.init_args
        if given := flags.get("init_args"):
            init_args = (init_args or {}) | {key: item.value() for key, item in given.mapping().items()}
        if service.kind == "cls":
            check_init_args(service.target, init_args)
        compute = configure(service.compute or Compute(), flags)
        if isinstance(found, Declared):
            pass_on_prefix(compute)  # a flag may have replaced env_vars
        packaged = Packaged.of(service, compute, init_args)
    except TypeError as error:
        raise ValueError(str(error)) from None
    reuses = isinstance(found, Declared) and found._arguments.get("get_if_exists")
    return replace(
        packaged,
        needs=frozenset(each.service_name for each in occurrences(init_args, Declared)),
        stand_ins=tuple(service.candidates()) if reuses else (),
    )
