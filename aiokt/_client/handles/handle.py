"""What every handle has: a service, a mode and call options. A handle can travel as a value."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Coroutine, Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, Unpack

from aiokt._blocking import run
from aiokt._client.deploy.displaced import warn_if_displaced
from aiokt._client.modes import Mode
from aiokt._client.options import CallOptions, Given
from aiokt._client.service import ServiceRef
from aiokt.wire import hooks
from aiokt.wire.codecs import dataclass_codec
from aiokt.wire.errors import CallTimeout

if TYPE_CHECKING:
    from aiokt._client.calls.call import CallSite

Prefixes = str | Iterable[str] | None

NO_OPTIONS = CallOptions()


class Handle(Generic[Mode]):
    _kinds: ClassVar[tuple[str, ...]]

    _service: ServiceRef
    _options: CallOptions
    _async: bool
    _mode_is_set: bool  # by the user, so that no deploy changes it
    _method = ""
    _plan: "CallSite | None" = None

    @classmethod
    def _of(
        cls,
        service: ServiceRef,
        awaitable: bool = False,
        options: CallOptions = NO_OPTIONS,
        method: str = "",
    ) -> Self:
        handle = cls.__new__(cls)
        handle._attach(service, awaitable, options)
        handle._method = method
        return handle

    def _attach(
        self, service: ServiceRef, awaitable: bool = False, options: CallOptions = NO_OPTIONS
    ) -> None:
        self._service, self._async, self._options, self._mode_is_set = service, awaitable, options, False

    def _copy(self) -> Self:
        copy = self._of(self._service, self._async, self._options, self._method)
        copy._mode_is_set = self._mode_is_set
        return copy

    def _changed(self) -> None:
        """Forget what was worked out from the mode and the options."""
        self._plan = None

    def _in_mode(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        return coroutine if self._async else run(coroutine)

    @contextlib.asynccontextmanager
    async def _in_time(self, doing: str) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(self._options.timeout) as timeout:
                yield
        except TimeoutError:
            if not timeout.expired():
                raise
            raise CallTimeout(f"the timeout passed while {doing} {self._service.name}") from None

    @property
    def async_(self) -> bool:
        """Whether all that this handle does is awaited. If not, it blocks."""
        return self._async

    @async_.setter
    def async_(self, value: bool) -> None:
        self._async, self._mode_is_set = bool(value), True
        self._changed()

    def options(self, **options: Unpack[Given]) -> Self:
        """A handle whose calls have these options, on top of this one's."""
        copy = self._copy()
        copy._options = self._options.updated(dict(options))
        return copy

    def __repr__(self) -> str:
        service = self._service
        name = service.info.name if service.info else service.name
        mode = "awaitable" if self._async else "blocking"
        return f"<aiokt.{type(self).__name__} {name}{self._method and '.'}{self._method}, {mode}>"

    def __aiokt_state__(self) -> dict[str, Any]:
        service = self._service
        warn_if_displaced(service)
        state = {
            "kind": service.kind,
            "name": service.info.name if service.info else service.name,
            "namespace": service.place,
            "method": self._method,
            "async": self._async,
            "options": self._options.dump(),
        }
        if service.info is not None:
            # Calls name no revision, and with one every redeploy would change the state.
            return state | {"info": dataclass_codec.dump(replace(service.info, revision=0))}
        # The receiver lacks our settings, so it gets the names that they lead to.
        return state | {"names": service.candidates(), "interface": dataclass_codec.dump(service.interface)}

    def __reduce__(self) -> tuple[Any, ...]:
        return hooks.load_handle, (self.__aiokt_state__(),)

    def __copy__(self) -> Self:
        return self._copy()

    def __deepcopy__(self, memo: object) -> Self:
        return self._copy()


def prefixes_of(given: Prefixes) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given or ())
