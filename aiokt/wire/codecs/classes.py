"""Classes by name: what to call one on the wire, and how to find it again without importing anything."""

import sys
import types
import weakref
from typing import Any

from aiokt.wire import errors
from aiokt.wire.former_names import current_name, former_name
from aiokt.wire.hooks import MAIN_ALIAS

_MAIN_NAMES = {MAIN_ALIAS, "__mp_main__"}

# Classes that came by value with the target. They hide whatever else has their name.
_carried: dict[tuple[str, str], type] = {}
# Classes that this process has named, so that one defined in a function is found when it comes back.
_named: weakref.WeakValueDictionary[tuple[str, str], type] = weakref.WeakValueDictionary()


def name_of(cls: type) -> tuple[str, str]:
    module, qualname = cls.__module__, cls.__qualname__
    name = former_name(module, qualname) or ("__main__" if module in _MAIN_NAMES else module, qualname)
    if _named.get(name) is not cls:
        _named[name] = cls
    return name


def carry(cls: type) -> None:
    _carried[name_of(cls)] = cls


def find(module: str, qualname: str) -> type | None:
    return find_defined(module, qualname) or _named.get((module, qualname))


def find_defined(module: str, qualname: str) -> type | None:
    """Find a class that the target carried or that an imported module holds."""
    if carried := _carried.get((module, qualname)):
        return carried
    if module == "aiokt" and qualname in errors.BY_NAME:
        return errors.BY_NAME[qualname]
    module, qualname = current_name(module, qualname)
    found: Any = sys.modules.get(module)
    for name in qualname.split("."):
        # Not getattr(): a lazy module would import what it is asked for.
        if issubclass(type(found), types.ModuleType):
            found = object.__getattribute__(found, "__dict__").get(name)
        elif issubclass(type(found), type):
            found = vars(found).get(name)
        else:
            return None
    return found if issubclass(type(found), type) else None


def derives(cls: type, module: str, name: str) -> bool:
    """Whether `cls` is a kind of `module.name`. Nothing is, while that module is not imported."""
    base = getattr(sys.modules.get(module), name, None)
    return base is not None and base in cls.__mro__


def is_model(cls: type) -> bool:
    return derives(cls, "pydantic.main", "BaseModel")


def is_named_tuple(cls: type) -> bool:
    return issubclass(cls, tuple) and hasattr(cls, "_fields")


def _native_base(cls: Any) -> Any:
    """The class whose `__new__` makes an instance of `cls` without running any of the user's code."""
    while not isinstance(vars(cls).get("__new__"), types.BuiltinFunctionType):
        cls = cls.__base__
    return cls


def bare_exception(cls: type[Any], args: tuple[Any, ...]) -> Any:
    """Make an exception without running a constructor, whose parameters need not match `args`."""
    error: Any
    if issubclass(cls, BaseExceptionGroup):
        error = BaseExceptionGroup.__new__(cls, *args)
    else:
        try:
            error = _native_base(cls).__new__(cls)
        except TypeError:  # A class written in Rust or C++ may have no instance without them.
            error = _native_base(cls).__new__(cls, *args)
    object.__setattr__(error, "args", args)
    return error
