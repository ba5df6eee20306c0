"""The dashboard in a namespace of many services: how soon it answers, and what keeping it open costs."""

import argparse
import asyncio
import collections
import concurrent.futures
import shutil
import statistics
import time
from collections.abc import Callable
from urllib.parse import urlencode

import psutil
from playwright.sync_api import Page, sync_playwright

import aiokt as kt
from aiokt._blocking import run
from benchmarks.own_gateway import gateway_process

_REPEATS = 5
_WATCHED_SECONDS = 20.0
_NEXT_FRAME = "new Promise((done) => requestAnimationFrame(() => setTimeout(done)))"


async def _fill(client: kt.AsyncClient, services: int) -> str:
    """One service runs, and the others are copies of it with no replica. Gives the page's address."""
    await kt.cls(collections.Counter, name="service-0").to_async(kt.Compute())
    saved = await client._operate("backup.service", {"name": "service-0"})
    for start in range(1, services, 50):
        names = (f"service-{number}" for number in range(start, min(start + 50, services)))
        copies = ({"saved": saved | {"name": name, "replicas": 0}} for name in names)
        await asyncio.gather(*(client._operate("restore.service", copy) for copy in copies))
    address = (await client._session()).address
    return f"{address.url}/_/dashboard#{urlencode({'token': address.token})}"


def _timed(page: Page, act: Callable[[], object], shown: str) -> float:
    start = time.perf_counter()
    act()
    page.wait_for_function("(selector) => document.querySelector(selector)", arg=shown)
    page.evaluate(_NEXT_FRAME)
    return time.perf_counter() - start


def _cpu_share(process: psutil.Process) -> float:
    before = sum(process.cpu_times()[:2])
    time.sleep(_WATCHED_SECONDS)
    return (sum(process.cpu_times()[:2]) - before) / _WATCHED_SECONDS


def _use(page: Page, url: str, gateway: psutil.Process) -> None:
    taken = collections.defaultdict(list)
    steps = {
        "Opening the overview": (lambda: page.goto(url), "#all-services tbody"),
        "Filtering": (lambda: page.fill("#service-filter", "service_0"), "#services a:only-child"),
        "Opening a service": (lambda: page.dispatch_event("#services a", "click"), "#replicas tbody"),
        "Going back": (page.go_back, "#all-services tbody"),
    }
    for _ in range(_REPEATS):
        page.goto("about:blank")
        for name, (act, shown) in steps.items():
            taken[name].append(_timed(page, act, shown))
    for name, seconds in taken.items():
        print(f"{name}: {statistics.median(seconds):.2f} s, at worst {max(seconds):.2f} s")

    page.fill("#service-filter", "")
    devtools = page.context.new_cdp_session(page)
    devtools.send("Performance.enable")

    def busy_seconds() -> float:
        metrics = devtools.send("Performance.getMetrics")["metrics"]
        return float(next(each["value"] for each in metrics if each["name"] == "TaskDuration"))

    before, watched = busy_seconds(), _cpu_share(gateway)
    print(
        f"The open overview keeps its tab busy {(busy_seconds() - before) / _WATCHED_SECONDS:.1%} of the time"
    )
    page.close()
    print(f"The gateway uses {watched:.1%} of a core with it, and {_cpu_share(gateway):.1%} without")


def _browse(url: str, gateway: psutil.Process) -> None:
    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        _use(browser.new_page(bypass_csp=True), url, gateway)  # or Playwright could not wait in the page


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--services", type=int, default=500)
    options = parser.parse_args()
    with kt.testing.gateway() as client, concurrent.futures.ThreadPoolExecutor(1) as thread:
        thread.submit(_browse, run(_fill(client, options.services)), gateway_process()).result()


if __name__ == "__main__":
    main()
