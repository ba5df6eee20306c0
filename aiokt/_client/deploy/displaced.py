"""Noticing that a deploy took over the service of another handle, because both targets give the same name."""

import functools
import sys
import warnings
import weakref
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from aiokt._client.service import CommandTarget, ServiceRef
from aiokt._targets import target_of
from aiokt.wire.schema.spec import Code

# The services that this process has deployed and still has a handle on.
_deployed: weakref.WeakValueDictionary[int, ServiceRef] = weakref.WeakValueDictionary()


def note_deploy(service: ServiceRef, code: Code) -> None:
    """The warning waits until a displaced handle is used: one that is dropped makes this a redeploy."""
    service.origin, service.displaced = (_identity(service.target, code), code.init_args), None
    _deployed[id(service)] = service
    for other in _sharing(service):
        is_accident = service.is_name_derived and other.origin != service.origin
        other.displaced = _message(other, service) if is_accident else None
        other.info = other.info and replace(other.info)  # so that its next call takes the path that warns


def note_reuse(service: ServiceRef) -> None:
    """For `get_if_exists`, which goes by the name alone."""
    service.origin = service.displaced = None
    for other in _sharing(service) if service.is_name_derived else ():
        if other.origin and not other.displaced and _label(other) != _label(service):
            service.displaced = _message(service, other)


def _sharing(service: ServiceRef) -> Iterator[ServiceRef]:
    for reference in _deployed.valuerefs():
        if (other := reference()) and other is not service and _address(other) == _address(service):
            yield other


def warn_if_displaced(service: ServiceRef) -> None:
    message, service.displaced = service.displaced, None
    if message:
        frame, level = sys._getframe(), 1
        while frame.f_back and frame.f_globals.get("__name__", "").startswith("aiokt."):
            frame, level = frame.f_back, level + 1
        warnings.warn(message, RuntimeWarning, stacklevel=level)


def _address(service: ServiceRef) -> object:
    return (
        service.client and service.client._public_url,
        service.namespace,
        service.info and service.info.name,
    )


def _identity(target: Any, code: Code) -> object:
    """What an edit leaves as it is. Only a target that no name leads to has to go by its content."""
    if isinstance(target, CommandTarget):
        return target.words, target.directory
    if not code.target.pickled:
        return code.target.module, code.target.script, code.target.qualname
    module, qualname = getattr(target, "__module__", ""), getattr(target, "__qualname__", "")
    found = sys.modules.get(module)
    for name in qualname.split("."):
        found = target_of(getattr(found, name, None))
    return (module, qualname) if found is target else code.target.pickled


def _message(old: ServiceRef, new: ServiceRef) -> str:
    before, after = _label(old), _label(new)
    if before == after:
        assert old.origin and new.origin
        after += " with other init_args" if old.origin[0] == new.origin[0] else " with other values"
    return (
        f"This handle is for {before}, but its service {new.deployed!r} runs {after}, which gets the same "
        f"name. To have both, give each its own: kt.{new.kind}(..., name=...)"
    )


def _label(service: ServiceRef) -> str:
    target = service.target
    if isinstance(target, CommandTarget):
        return repr(" ".join(word for word in target.words if word.endswith(".py")) or target.words[0])
    while isinstance(target, functools.partial):
        target = target.func
    if service.kind == "asgi" and service.spec and (found := service.spec.code.target).qualname:
        return f"{found.module or '__main__'}.{found.qualname}"
    name = getattr(target, "__qualname__", type(target).__name__)
    line = f" of line {target.__code__.co_firstlineno}" if name.endswith("<lambda>") else ""
    return f"{getattr(target, '__module__', None)}.{name}{line}"
