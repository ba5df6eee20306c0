"""`stream_metrics`: prints what replicas use while a long call runs on them.

Calls are not timed one by one. A session looks at its open calls now and then, and one that it
meets twice is long.
"""

import asyncio
import contextvars
import weakref
from typing import Any

from aiokt._client.connection.attempt import Attempt
from aiokt._client.connection.session import ClientSession
from aiokt._client.console.output import notice
from aiokt._client.console.terminal import is_debugging
from aiokt.wire.calls.operations import PEER
from aiokt.wire.calls.request import Request
from aiokt.wire.codecs import plain

INTERVAL = 30.0
_MOST_REPLICAS = 8


class _Metered(Attempt):
    __slots__ = ("__weakref__",)  # being watched must not keep a call's arguments alive


def metered_attempt(session: ClientSession) -> Attempt:
    attempt = _Metered(session.caller, asyncio.Future(loop=session.loop))
    if not session.metering:
        session.metering = True
        _look_later(session, [attempt])
    return attempt


def _look_later(session: ClientSession, seen: list[_Metered]) -> None:
    # Weakly, or the timer would keep a closed session and its buffers for a whole interval.
    held = weakref.ref(session), weakref.WeakSet(seen)
    session.loop.call_later(INTERVAL, _look, *held, context=contextvars.Context())


def _look(owner: "weakref.ref[ClientSession]", seen: "weakref.WeakSet[_Metered]") -> None:
    if (session := owner()) is None:
        return
    sent = [call for call in session.caller.calls.values() if isinstance(call, _Metered) and not call.ended]
    if not sent or not session.welcome:  # the sessions of kt.testing have no gateway to ask
        session.metering = False
        return
    for (name, _), limiter in () if is_debugging() else session.limiters.items():
        if long := [attempt for attempt in sent if attempt.limiter is limiter and attempt in seen]:
            _ask(session, name, long)
    _look_later(session, sent)


def _ask(session: ClientSession, name: str, long: list[_Metered]) -> None:
    def report(answer: "asyncio.Future[Any]") -> None:
        if not (answer.cancelled() or answer.exception() or all(attempt.ended for attempt in long)):
            for line in describe(plain.unpack(answer.result())["services"][0]["replicas"]):
                notice(line)

    request = Request(session.caller, session.loop.create_future())
    request.answer.add_done_callback(report)
    request.start(PEER, "metrics", "", {}, plain.pack({"name": name}))


def describe(replicas: list[dict[str, Any]]) -> list[str]:
    """A line for each replica that is at work. Only the gateway knows which one has a given call."""
    busy = [replica for replica in replicas if replica["in_flight"] and replica["usage"]]
    lines = [f"({replica['name']}) {_in_words(replica['usage'])}" for replica in busy[:_MOST_REPLICAS]]
    if len(busy) > len(lines):
        lines.append(f"and {len(busy) - len(lines)} more at work; `kt dashboard` shows them all")
    return lines


def _in_words(usage: dict[str, Any]) -> str:
    words = f"CPU {usage['cpu']:.2f} cores, memory {_size(usage['memory'])}"
    if usage["memory_limit"]:
        words += f" of {_size(usage['memory_limit'])}"
    if usage["gpu_utilization"] is not None:
        words += f", GPU {usage['gpu_utilization']:.0%}"
    if usage["gpu_memory"] is not None:
        words += f", GPU memory {_size(usage['gpu_memory'])}"
    return words


def _size(amount: int) -> str:
    return f"{amount / 2**30:.1f} GiB" if amount >= 2**30 else f"{amount / 2**20:.0f} MiB"
