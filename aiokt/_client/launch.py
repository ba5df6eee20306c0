"""Following a revision's launch: its lines, its warnings, and its progress if it is slow."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from typing import Any

from aiokt._client.output import notice, print_lines
from aiokt.wire import shapes
from aiokt.wire.errors import ProtocolError
from aiokt.wire.status import ServiceInfo

_SLOW = 3.0


async def launch(events: AsyncGenerator[Any, None], name: str, *, logs: bool) -> ServiceInfo:
    loop = asyncio.get_running_loop()
    slow_at = loop.time() + _SLOW
    progress: asyncio.TimerHandle | None = None
    try:
        async with contextlib.aclosing(events):
            async for event in events:
                if "done" in event:
                    return shapes.load(ServiceInfo, event["done"], strict=False)
                if "warning" in event:
                    notice(f"warning: {name}: {event['warning']}")
                if logs and "progress" in event:
                    if progress is not None and loop.time() < slow_at:
                        progress.cancel()
                    progress = loop.call_at(slow_at, notice, f"{name}: {event['progress']}")
                for line in event.get("lines", ()) if logs else ():
                    print_lines(line["replica"], line["text"])
    finally:
        if progress is not None:
            progress.cancel()
    raise ProtocolError(f"the launch of {name} ended without an outcome")
