"""Injecting faults one after another while a workload runs, and waiting for what they held to be freed."""

import asyncio
import contextlib
import time

import httpx
import psutil

from support.faults.workload import HANG


def shuffled(kinds, count, chance):
    """Whole decks, so that every kind comes up."""
    decks = (chance.sample(kinds, len(kinds)) for _ in range(count // len(kinds) + 1))
    return [kind for deck in decks for kind in deck][:count]


async def suffer(stage, workload, faults, calls, after_each=None):
    start = workload.ended.total()
    async with workload.running():
        for number, fault in enumerate(faults):
            await workload.until_ended(start + calls * number // len(faults))
            await workload.until_ended(workload.ended.total() + 100)
            print(f"{time.strftime('%X')} {fault} after {workload.ended.total():,} calls")
            async with asyncio.timeout(2 * HANG):
                await getattr(stage, fault)()
                await stage.settled()
            if after_each:
                await after_each()
        await workload.until_ended(max(start + calls, workload.ended.total() + 100))


async def back_to(baseline, stage):
    grown = None
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(45):  # a lost session lingers for 30 s
            while grown != {}:
                with contextlib.suppress(psutil.Error, FileNotFoundError, httpx.HTTPError):  # one is leaving
                    held = await stage.holdings()
                    grown = {
                        name: (baseline[name], now) for name, now in held.items() if now > baseline[name]
                    }
                await asyncio.sleep(0.1)
    assert grown == {}, grown
