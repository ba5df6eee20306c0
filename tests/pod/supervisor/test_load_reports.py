from aiokt.wire.schema.reported_load import ReportedLoad
from aiokt_pod.supervisor.load_reports import FRESH_BEATS, WorkerLoad, replica_load


def lapses(worker, beats, *, has_calls):
    return [worker.beat(has_calls=has_calls) for _ in range(beats)].count(True)


def test_a_report_lapses_once_and_is_then_unknown():
    worker = WorkerLoad(ReportedLoad(0.8, 0))
    assert lapses(worker, FRESH_BEATS, has_calls=False) == 0
    assert replica_load([worker]) == (0.8, 0)
    assert lapses(worker, 5, has_calls=False) == 1
    assert replica_load([worker]) is None


def test_a_load_of_zero_stands_for_as_long_as_the_worker_is_idle():
    worker = WorkerLoad(ReportedLoad(0.0, 0))
    assert lapses(worker, 100 * FRESH_BEATS, has_calls=False) == 0
    assert lapses(worker, FRESH_BEATS + 1, has_calls=True) == 1


def test_a_silent_worker_does_not_lower_the_mean():
    workers = [WorkerLoad(ReportedLoad(1.0, 3)), WorkerLoad(), WorkerLoad(ReportedLoad(0.5, 1))]
    assert replica_load(workers) == (0.75, 6)
