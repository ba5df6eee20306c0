"""A service that is checked and packaged, however it was declared. Nothing here asks the gateway."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from aiokt._client.deploy.submit import DeployBundle, DeployOptions, destination
from aiokt._client.service import ServiceRef
from aiokt._declared.document import suggestion
from aiokt._resources.compute import Compute
from aiokt.wire.schema.schedules import ScheduleSpec
from aiokt.wire.signatures import signature_of


@dataclass(frozen=True)
class Packaged(DeployBundle):
    needs: frozenset[str] = frozenset()  # the services whose handles its constructor is given
    stand_ins: tuple[str, ...] = ()  # if one of these services exists, it is used as it is
    schedules: tuple[ScheduleSpec, ...] | None = None  # None: its file has no say in them

    @classmethod
    def of(cls, service: ServiceRef, compute: Compute, init_args: dict[str, Any] | None = None) -> "Packaged":
        order = DeployOptions(compute, init_args)
        _, namespace = destination(service, order)
        return cls.pack(service, order, namespace)

    def keeping_state(self) -> "Packaged":
        """If it is a class, and so has any."""
        return replace(self, keep_state=self.package.code.target.kind == "cls")


def check_init_args(target: type, init_args: dict[str, Any] | None) -> None:
    try:
        signature = signature_of(target)
    except (TypeError, ValueError):
        return
    for name in init_args or ():
        try:
            signature.bind_partial(**{name: None})
        except TypeError:
            nearest = suggestion(name, signature.parameters)
            raise ValueError(f"{target.__name__} takes no argument {name!r}{nearest}") from None
    try:
        signature.bind(**init_args or {})
    except TypeError as error:
        raise ValueError(f"the init_args of {target.__name__} are {error}") from None


def substitute(value: Any, kind: type, replace: Callable[[Any], Any]) -> Any:
    """`value`, with each `kind` in it replaced."""
    if isinstance(value, kind):
        return replace(value)
    if type(value) is dict:
        return {key: substitute(item, kind, replace) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(substitute(item, kind, replace) for item in value)
    return value


def occurrences(value: Any, kind: type) -> list[Any]:
    found: list[Any] = []
    substitute(value, kind, found.append)
    return found
