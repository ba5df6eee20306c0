"""`kt.cls`: an instance of a class as a service, and its methods."""

import functools
from typing import Any

from aiokt._client.handles.deployable import Deployable
from aiokt._client.handles.handle import Prefixes
from aiokt._client.handles.pinned import Session
from aiokt._client.handles.remote import Remote
from aiokt._client.modes import Awaited, Blocking, Mode  # noqa: F401  (named in quotes)
from aiokt._client.options import Serialization
from aiokt._targets import target_of

_OF_THE_COMPUTE = ("ssh", "run_bash", "rsync")


class Method(Remote[Any, Mode]):
    """One method of a deployed class."""


class Cls(Deployable[Mode, "Cls[Awaited]", "Cls[Blocking]"]):
    """A handle on a class. Public names that the handle does not use are remote methods."""

    _kinds = ("cls",)

    def method(self, name: str) -> Method[Mode]:
        """The remote method `name`, even if the handle itself uses that name."""
        if not isinstance(name, str) or not name:
            raise TypeError(f"a method's name must be text that is not empty, not {name!r}")
        return Method._of(self._service, self._async, self._options, name)

    def __getattr__(self, name: str) -> Method[Mode]:
        if name.startswith("_") or hasattr(Cls, name):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        if name in _OF_THE_COMPUTE:
            compute = self.compute or self._own_compute()
            return getattr(compute, f"{name}_async" if self._async else name)  # type: ignore[no-any-return]
        if name == "session":  # never remembered, since a deploy may add or remove the class's own
            is_remote = name in self._service.interface.methods
            return self.method(name) if is_remote else functools.partial(Session, self)  # type: ignore[return-value]
        method = vars(self)[name] = self.method(name)  # so that the next call finds it at no cost
        return method

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), "session", *self._service.interface.methods})

    def _changed(self) -> None:
        for name in [name for name, value in vars(self).items() if isinstance(value, Method)]:
            del vars(self)[name]


def cls(
    class_obj: Any = None,
    name: str | None = None,
    get_if_exists: bool = True,
    reload_prefixes: Prefixes = None,
    *,
    serialization: Serialization | None = None,
) -> Cls[Blocking]:
    """A handle to deploy `class_obj` with. Given only a name, it looks that service up now."""
    target = target_of(class_obj)
    if target is not None and not isinstance(target, type):
        raise TypeError(
            f"kt.cls takes a class, not {target!r:.80}. Give its constructor's arguments as init_args; "
            "for a function, use kt.fn"
        )
    handle: Cls[Blocking] = Cls._make(target, name, get_if_exists, reload_prefixes, serialization)
    return handle
