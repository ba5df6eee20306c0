"""What every system runs. It is copied into a scratch project, as `bench_target`."""

import asyncio
import os
from collections.abc import AsyncIterator
from typing import Any

EDITION = 0


async def echo_async(value: object) -> object:
    return value


def echo_sync(value: object) -> object:
    return value


async def echo_later(value: object, seconds: float) -> object:
    await asyncio.sleep(seconds)
    return value


async def count(items: int) -> AsyncIterator[int]:
    for number in range(items):
        yield number


def total(array: Any) -> tuple[float, int]:
    return float(array.sum()), os.getpid()


def sample(array: Any, index: int) -> float:
    return float(array[index::1000].sum())


def edition() -> int:
    return EDITION
