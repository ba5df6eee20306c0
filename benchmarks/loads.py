"""Ways to load an echo function. Every answer is checked. Needs only the standard library."""

import asyncio
import itertools
import time
from collections.abc import Awaitable, Callable
from typing import Any

Call = Callable[[Any], Awaitable[Any]]


class WrongAnswer(Exception):
    pass


def expect(answer: Any, expected: Any) -> None:
    if answer != expected:
        raise WrongAnswer(f"expected {expected!r:.80}, got {answer!r:.80}")


async def one_at_a_time(call: Call, going: Callable[[], bool]) -> list[float]:
    """The seconds that each call took. There is at least one."""
    taken: list[float] = []
    while not taken or going():
        start = time.perf_counter()
        answer = await call(len(taken))
        expect(answer, len(taken))
        taken.append(time.perf_counter() - start)
    return taken


async def closed_loop(call: Call, callers: int, going: Callable[[], bool]) -> int:
    """Keep `callers` calls in flight. Gives how many were made."""
    numbers = itertools.count()

    async def caller() -> None:
        while going():
            number = next(numbers)
            expect(await call(number), number)

    await asyncio.gather(*(caller() for _ in range(callers)))
    return next(numbers)


async def open_loop(call: Call, rate: float, seconds: float) -> list[float]:
    """Calls arrive on schedule, answered or not. Each is timed from when it was due, so stalls count."""

    async def arrive(number: int, due: float) -> float:
        expect(await call(number), number)
        return time.perf_counter() - due

    start, arrivals = time.perf_counter(), []
    for number in range(int(rate * seconds)):
        due = start + number / rate
        await asyncio.sleep(due - time.perf_counter())
        arrivals.append(asyncio.create_task(arrive(number, min(due, time.perf_counter()))))
    return await asyncio.gather(*arrivals)


def lasting(seconds: float) -> Callable[[], bool]:
    deadline = time.perf_counter() + seconds
    return lambda: time.perf_counter() < deadline
