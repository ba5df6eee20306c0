"""Reading a project's source."""

import gc
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

from aiokt._code.imports import parse_source


def test_deploys_may_parse_at_once_though_the_collector_switches_threads():
    def switch_threads(*_):
        time.sleep(0.001)

    def parse(depth):
        return parse(depth - 1) if depth else parse_source(b"import os\n" * 2000)

    filters = list(warnings.filters)
    gc.callbacks.append(switch_threads)  # as any finalizer may
    try:
        with ThreadPoolExecutor(4) as threads:
            assert [len(tree.body) for tree in threads.map(parse, range(8))] == [2000] * 8
    finally:
        gc.callbacks.remove(switch_threads)
    assert warnings.filters == filters
