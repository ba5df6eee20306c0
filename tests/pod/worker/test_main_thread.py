"""State that is bound to a thread, in a real pod's worker."""

import pytest

from support.pods import result, running_pod

pytestmark = pytest.mark.anyio

STORE = """
import asyncio, atexit, os, signal, sqlite3, threading, time

atexit.register(print, "at exit")

class Store:
    def __init__(self):
        self.db = sqlite3.connect(":memory:")
        self.ticked = threading.Event()
        self.task = asyncio.create_task(self._tick())
    async def _tick(self):
        while True:
            await asyncio.sleep(0.01)
            self.ticked.set()
    def __enter__(self): self.db.execute("CREATE TABLE t AS SELECT 1 UNION SELECT 2")
    def __exit__(self, *_):
        print("exiting")
        print("closed", self.db.close())
    def check_health(self): print("checked", *self.db.execute("SELECT count(*) FROM t").fetchone())
    def rows(self): yield from self.db.execute("SELECT * FROM t")
    def as_in_a_program(self):
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        self.ticked.clear()
        return self.ticked.wait(60), asyncio.run(asyncio.sleep(0, "ran"))
    def hang(self):
        print("hanging")
        time.sleep(1000)
"""


async def test_at_concurrency_one_a_sync_class_lives_on_one_thread(pod):
    await pod.deploy(STORE, "Store", threads=1)
    assert await pod.call("rows") == await pod.call("rows", timeout=60) == [(1,), (2,)]
    assert await pod.call("as_in_a_program") == (True, "ran")
    await pod.printed("checked 2")

    source = "import sqlite3\ndb = sqlite3.connect(':memory:')\ndef f(): return list(db.execute('SELECT 1'))"
    await pod.deploy(source, "f", threads=1)
    assert await pod.call("") == [(1,)]
    await pod.printed("at exit")
    assert "closed None" in pod.texts


async def test_a_call_that_holds_the_main_thread_stops_neither_checks_nor_the_exit(tmp_path):
    source = STORE + "    def check_health(self): print('checked', threading.main_thread().is_alive())"
    source = source.replace("def __exit__", "def __exit__(self, *_): print('exited')\n    def _unused")
    source += "\nimport aiokt_pod.worker.health\naiokt_pod.worker.health.INTERVAL = 0.05"
    async with running_pod(tmp_path) as pod:
        await pod.deploy(source, "Store", threads=1)
        hanging = pod.start("hang", timeout=1000)
        await pod.printed("hanging")
        checks = pod.texts.count("checked True")
        await pod.until(lambda: pod.texts.count("checked True") > checks + 1)
        hanging.cancel()
        await pod.deploy("def f(): return 1", "f")
        await pod.printed("at exit")
        assert "exited" in pod.texts


async def test_what_is_async_keeps_the_main_thread_and_every_call_sees_the_starts_variables(pod):
    source = """
        import decimal, functools, threading
        import aiokt as kt
        decimal.getcontext().prec = 3
        def seen(): return str(decimal.Decimal(1) / 3), threading.current_thread() is threading.main_thread()
        async def hidden(): return seen()
        f = functools.wraps(hidden)(lambda: hidden())
        class Mixed:
            def plain(self): return seen()
            async def awaited(self): return seen()
            @kt.batched
            def batched(self, items): return [seen()]
    """
    await pod.deploy(source, "f", threads=1)
    assert await pod.call("") == ("0.333", True)
    await pod.deploy(source, "Mixed", threads=1)
    calls = pod.start("plain"), pod.start("awaited"), pod.start("batched", 1)
    assert [await result(call) for call in calls] == [("0.333", False), ("0.333", True), ("0.333", False)]
