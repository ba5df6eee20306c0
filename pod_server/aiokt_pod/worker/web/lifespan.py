"""An ASGI app's start-up and shutdown."""

import asyncio
import contextlib
import sys
import traceback
from collections.abc import AsyncIterator
from typing import Any

from aiokt.wire.calls.web import App, Message
from aiokt.wire.errors import StartupError
from aiokt_pod.worker.background import end_worker


@contextlib.asynccontextmanager
async def lifespan(app: App) -> AsyncIterator[dict[str, Any]]:
    """Gives the state that the app wants each request to have."""
    state: dict[str, Any] = {}
    events: asyncio.Queue[Message] = asyncio.Queue(2)
    replies: asyncio.Queue[Message] = asyncio.Queue(3)
    serving = False  # between a start-up that completed and the shutdown

    async def reply(message: Message) -> None:
        if not message["type"].startswith("lifespan."):
            raise RuntimeError(f"{message['type']} is no answer to a lifespan event")
        replies.put_nowait(message)

    async def run() -> None:
        scope = {"type": "lifespan", "asgi": {"version": "3.0", "spec_version": "2.0"}, "state": state}
        try:
            await app(scope, events.get, reply)
        except BaseException:  # CancelledError too, or `announce` would wait for ever
            if serving:  # what the lifespan held is gone, and only a new worker can start it again
                end_worker(f"The app's lifespan failed while it was serving:\n{traceback.format_exc()}")
            with contextlib.suppress(asyncio.QueueFull):
                replies.put_nowait({"type": "raised", "message": traceback.format_exc()})
        else:
            await replies.put({"type": "returned"})

    async def announce(event: str) -> Message:
        events.put_nowait({"type": event})
        return await replies.get()

    task = asyncio.create_task(run())
    try:
        outcome = await announce("lifespan.startup")
        if outcome["type"] == "lifespan.startup.failed":
            raise StartupError(f"The app's start-up failed:\n{outcome.get('message', '')}".rstrip())
        if outcome["type"] == "raised" and events.empty():
            # By ASGI's rules this only means that the app knows no lifespan, but it did ask for the event.
            print(f"Serving without a lifespan, which raised:\n{outcome['message']}", file=sys.stderr)
        serving = outcome["type"] == "lifespan.startup.complete"
        yield state
        if serving:
            serving = False
            outcome = await announce("lifespan.shutdown")
            if outcome["type"] in ("lifespan.shutdown.failed", "raised"):
                print(f"The app's shutdown failed:\n{outcome.get('message', '')}", file=sys.stderr)
    finally:
        serving = False
        task.cancel()
        await asyncio.wait([task])
