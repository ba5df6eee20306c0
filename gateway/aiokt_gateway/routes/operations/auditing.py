"""Puts an operation in the audit log: before it begins, since it may never end, and again if it fails."""

import contextlib
from collections.abc import AsyncGenerator, Callable, Iterator
from typing import Any

from aiokt_gateway.routes.operations.context import OperationContext

_TEXT_LIMIT = 200


class AuditedOperation:
    def __init__(
        self, context: OperationContext, name: str, shown: dict[str, Any], work: Callable[[], Any]
    ) -> None:
        self._context = context
        self._work = work
        arguments = {
            key: value[:_TEXT_LIMIT] if isinstance(value, str) else value for key, value in shown.items()
        }
        self._entry = {"token": context.principal.label, "action": name, "arguments": arguments}

    async def answer(self) -> Any:
        with self._recorded():
            return await self._work()

    async def stream(self) -> AsyncGenerator[Any, None]:
        with self._recorded():
            async with contextlib.aclosing(self._work()) as items:
                async for item in items:
                    yield item

    @contextlib.contextmanager
    def _recorded(self) -> Iterator[None]:
        log, namespace = self._context.gateway.audit_log, self._context.namespace
        log.write(namespace, self._entry)
        try:
            yield
        except Exception as error:
            log.write(namespace, self._entry | {"error": type(error).__name__})  # its text may be the user's
            raise
