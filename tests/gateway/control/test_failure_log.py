import pytest

from aiokt_gateway.control.failure_log import GROUPS, FailureLog
from aiokt_gateway.routing.failed_call import FailedCall


class Recorder:
    def __init__(self):
        self.now, self.written = 0.0, []
        self.log = FailureLog(self.written.extend, lambda: self.now)

    def fail(self, error, line=None, request_id="id", path="/code/1/model.py"):
        traceback = f'Traceback:\n  File "{path}", line {line}, in run\n    boom\n{error}\n' if line else ""
        self.log.record(FailedCall(request_id, "run", "pod", False, error, traceback))

    def counts(self):
        return {group["error"]: group["count"] for group in self.log.groups()}


@pytest.fixture
def recorder():
    return Recorder()


def test_a_group_is_a_class_and_a_line_whatever_the_message_or_the_checkout(recorder):
    recorder.fail("KeyError: 1", line=7, request_id="a")
    recorder.fail("KeyError: 2", line=7, request_id="b", path="/code/2/model.py")
    recorder.fail("KeyError: 3", line=8)
    recorder.fail("ValueError: 4", line=7)
    recorder.fail("CallTimeout: in the queue")
    recorder.fail("CallTimeout: in a pod")
    assert recorder.counts() == {
        "KeyError: 2": 2,
        "KeyError: 3": 1,
        "ValueError: 4": 1,
        "CallTimeout: in a pod": 2,
    }
    assert recorder.log.groups()[0]["request_ids"] == ("b", "a")
    recorder.fail("KeyError: 3", line=8)
    mixed = [group["error"] for group in recorder.log.groups() if group["messages_differ"]]
    assert mixed == ["KeyError: 2", "CallTimeout: in a pod"]


def test_a_flood_is_counted_in_full_but_written_in_part_and_hides_no_rare_error(recorder):
    for number in range(100_000):
        recorder.now = number / 10_000
        recorder.fail("Overloaded: full")
        if number == 90_000:
            recorder.fail("KeyError: rare", line=1, request_id="rare")
    assert recorder.counts() == {"Overloaded: full": 100_000, "KeyError: rare": 1}
    assert len(recorder.written) < 2000 and "rare" in [request_id for _, _, request_id, _ in recorder.written]

    recorder.now += 1
    recorder.fail("Overloaded: full")
    later = Recorder()
    later.log.recall({"time": at, "request_id": id, "text": text} for at, _, id, text in recorder.written)
    assert later.counts() == recorder.counts()


def test_groups_and_their_texts_are_bounded(recorder):
    for line in range(1, 5000):
        recorder.fail(f"KeyError: {'x' * 20_000}end", line=line)
    assert len(recorder.log.groups()) == GROUPS and len(recorder.written) <= 2000
    latest = recorder.log.groups()[-1]
    assert len(latest["error"] + latest["traceback"]) < 10_000 and latest["traceback"].endswith("end\n")
