"""No-op workflows through a DBOS queue, each with its result read back.

python -m benchmarks.systems.dbos_queue DATABASE_URL COUNT
"""

import sys
import time

from dbos import DBOS

_POLL_EVERY = 0.01


@DBOS.workflow()
def echo(value: int) -> int:
    return value


def seconds_for(url: str, count: int) -> float:
    DBOS(config={"name": "bench", "system_database_url": url, "log_level": "ERROR"})
    DBOS.launch()
    try:
        queue = DBOS.register_queue("echo", polling_interval_sec=_POLL_EVERY)
        queue.enqueue(echo, 0).get_result(polling_interval_sec=_POLL_EVERY)
        start = time.perf_counter()
        handles = [queue.enqueue(echo, number) for number in range(count)]
        if [handle.get_result(polling_interval_sec=_POLL_EVERY) for handle in handles] != list(range(count)):
            raise AssertionError("a result is wrong")
        return time.perf_counter() - start
    finally:
        DBOS.destroy()


if __name__ == "__main__":
    print(seconds_for(sys.argv[1], int(sys.argv[2])))
