"""What `batched` and `multiplexed` both need to know of the function that they decorate."""

import asyncio
import inspect
from collections.abc import Callable
from typing import Any

from aiokt.wire.signatures import signature_of


class Decorated:
    def __init__(self, function: Callable[..., Any], decorator: str) -> None:
        if not inspect.isfunction(function):
            raise TypeError(
                f"@{decorator} goes directly on a def, and takes only keyword options; it got {function!r}"
            )
        self.function = function
        self.name = function.__qualname__
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError(f"@{decorator} needs a function that returns, but {self.name} yields")
        self.signature = signature_of(function)
        names = list(self.signature.parameters)
        self.is_method = names[:1] in (["self"], ["cls"])
        self.inputs = names[self.is_method :]
        self.is_async = inspect.iscoroutinefunction(function)

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Every parameter's value, in order."""
        try:
            bound = self.signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{self.name}(): {error}") from None
        bound.apply_defaults()
        return bound.arguments

    async def run(self, arguments: dict[str, Any]) -> Any:
        """Call the function, in a thread if it is sync."""
        bound = inspect.BoundArguments(self.signature, arguments)
        if self.is_async:
            return await self.function(*bound.args, **bound.kwargs)
        return await asyncio.to_thread(self._run_sync, bound)

    def _run_sync(self, bound: inspect.BoundArguments) -> Any:
        try:
            return self.function(*bound.args, **bound.kwargs)
        except StopIteration as error:  # which no future can carry
            raise RuntimeError(f"{self.name} raised StopIteration") from error


def check_count(name: str, value: int) -> None:
    if type(value) is not int or value < 1:
        raise ValueError(f"{name} must be a whole number, at least 1, not {value!r}")
