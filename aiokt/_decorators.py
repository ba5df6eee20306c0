"""Decorators that declare a service beside its code, for `kt deploy`. They need no library."""

import functools
import os
from collections.abc import Callable, Iterable
from typing import Any

from aiokt._config import config
from aiokt._names import own_names

Decorator = Callable[[Any], Any]

# What this process serves. The decorators that come later may not know its service's name.
_served: list[object] = []


def compute(
    get_if_exists: bool = False,
    reload_prefixes: str | Iterable[str] = (),
    *,
    name: str | None = None,
    init_args: dict[str, Any] | None = None,
    serialization: str | None = None,
    **options: Any,
) -> Decorator:
    """Make a function or class a service on `Compute(**options)`.

    The result is a handle, except in the service's own workers, where it is the plain object.
    """
    if callable(get_if_exists):
        raise TypeError("@kt.compute needs its parentheses: write @kt.compute() or @kt.compute(cpus=1)")
    service = {
        "get_if_exists": get_if_exists,
        "reload_prefixes": reload_prefixes,
        "name": name,
        "init_args": init_args,
        "serialization": serialization,
    }
    return lambda target: _declare(target, "compute", options, service)


def distribute(distribution_type: str | None = None, workers: int | None = None, **options: Any) -> Decorator:
    """Add `Compute.distribute(...)` to a service's declaration."""
    if callable(distribution_type):
        raise TypeError('@kt.distribute needs its arguments: write @kt.distribute("pytorch", workers=2)')
    given = {"distribution_type": distribution_type, "workers": workers}
    options |= {key: value for key, value in given.items() if value is not None}
    return lambda target: _declare(target, "distribute", options)


def autoscale(**options: Any) -> Decorator:
    """Add `Compute.autoscale(...)` to a service's declaration."""
    return lambda target: _declare(target, "autoscale", options)


def async_(target: Any) -> Any:
    """Make the declared service's handle an awaitable one."""
    return _declare(target, "async_", {})


def _declare(
    target: Any, section: str, options: dict[str, Any], service: dict[str, Any] | None = None
) -> Any:
    if any(target is served for served in _served):
        return target
    declared = target if isinstance(target, Declared) else Declared(target)
    if section in declared._sections:
        raise TypeError(f"{declared._name} has @kt.{section} twice; keep one")
    declared._sections[section] = options
    declared._arguments.update(service or {})
    if {"distribute", "autoscale"} <= declared._sections.keys():
        raise ValueError(f"{declared._name} cannot have both @kt.distribute and @kt.autoscale")
    if (running := os.environ.get("KT_SERVICE_NAME")) and running in own_names(declared._name):
        _served.append(declared.__aiokt_target__)
        return declared.__aiokt_target__
    return declared


def pass_on_prefix(compute: Any) -> None:
    """A declared service's workers import its file again, and must arrive at the same names."""
    naming = {"AIOKT_USERNAME": config.username, "AIOKT_PREFIX": config.prefix}
    compute.env_vars = {name: value for name, value in naming.items() if value} | compute.env_vars


class Declared:
    """Stands in for the handle, which is made at first use, when every decorator has had its say."""

    __aiokt_target__: Any
    _sections: dict[str, dict[str, Any]]
    _arguments: dict[str, Any]  # those of @kt.compute that are not Compute's

    def __init__(self, target: Any) -> None:
        if not callable(target):
            raise TypeError(f"aiokt's decorators go on a function or a class, not on {target!r}")
        functools.update_wrapper(self, target, updated=())
        self.__aiokt_target__ = target
        self._sections = {}
        self._arguments = {}

    def __repr__(self) -> str:
        return f"<declared service {self._name!r}>"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._handle(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._handle, name)

    def __setattr__(self, name: str, value: object) -> None:
        if name.startswith("_"):
            super().__setattr__(name, value)
        else:
            setattr(self._handle, name, value)

    def deploy(self) -> Any:
        """Deploy it as declared, and give its handle."""
        return self._handle.to(*self._order(), get_if_exists=self._arguments.get("get_if_exists", False))

    async def deploy_async(self) -> Any:
        reuse = self._arguments.get("get_if_exists", False)
        return await self._handle.to_async(*self._order(), get_if_exists=reuse)

    def _order(self) -> tuple[Any, Any]:
        return self._handle._service.compute or self._compute(), self._handle.init_args

    def __mro_entries__(self, bases: tuple[Any, ...]) -> tuple[type]:
        return (self.__aiokt_target__,)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._handle.__reduce_ex__(protocol)

    def __aiokt_state__(self) -> Any:
        return self._handle.__aiokt_state__()

    @property
    def _name(self) -> str:
        target = self.__aiokt_target__
        return str(self._arguments.get("name") or getattr(target, "__qualname__", type(target).__name__))

    @functools.cached_property
    def _handle(self) -> Any:
        from aiokt._client.handles.cls import cls
        from aiokt._client.handles.fn import fn

        target, get = self.__aiokt_target__, self._arguments.get
        make: Any = cls if isinstance(target, type) else fn
        handle = make(target, get("name"), True, get("reload_prefixes"), serialization=get("serialization"))
        handle.init_args = get("init_args")
        if "async_" in self._sections:
            handle.async_ = True
        handle.compute = self._compute()
        return handle

    def _compute(self) -> Any:
        from aiokt._resources.compute import Compute

        compute = Compute(**self._sections.get("compute", {}))
        pass_on_prefix(compute)
        for section in self._sections.keys() & {"distribute", "autoscale"}:
            getattr(compute, section)(**self._sections[section])
        return compute
