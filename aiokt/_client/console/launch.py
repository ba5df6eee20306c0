"""Following a revision's launch: its lines, its warnings, and its progress if it is slow."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from typing import Any

from aiokt._client.console.output import notice, printer_for
from aiokt._resources.logging_config import LoggingConfig
from aiokt.wire.codecs import dataclass_codec
from aiokt.wire.errors import ProtocolError
from aiokt.wire.schema.status import ServiceInfo

_SLOW = 3.0
_ALL = LoggingConfig()


async def launch(
    events: AsyncGenerator[Any, None], name: str, *, logs: bool, shown: LoggingConfig = _ALL
) -> ServiceInfo:
    print_lines = printer_for(shown)
    loop = asyncio.get_running_loop()
    untold: list[str] = []  # each piece of progress comes once, and a quick launch shows none
    slow_at = loop.time() + _SLOW

    def tell() -> None:
        while untold:
            notice(f"{name}: {untold.pop(0)}")

    timer = loop.call_at(slow_at, tell)
    try:
        async with contextlib.aclosing(events):
            async for event in events:
                if "done" in event:
                    return dataclass_codec.load(ServiceInfo, event["done"], strict=False)
                if "warning" in event:
                    notice(f"warning: {name}: {event['warning']}")
                if logs and shown.include_events and "progress" in event:
                    untold.append(event["progress"])
                    if loop.time() >= slow_at:
                        tell()
                for line in event.get("lines", ()) if logs else ():
                    print_lines(line["replica"], line["text"])
    finally:
        timer.cancel()
    raise ProtocolError(f"the launch of {name} ended without an outcome")
