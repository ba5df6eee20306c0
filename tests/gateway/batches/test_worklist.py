import random

import pytest

import aiokt as kt
from aiokt.wire.calls.retrying import overran
from aiokt.wire.codecs.failures import pack_failure
from aiokt.wire.schema.batches import BatchSettings
from aiokt_gateway.batches import worklist
from aiokt_gateway.batches.worklist import Worklist

SETTINGS = BatchSettings(retries=1, backoff=(8.0, 8.0))
LOST = pack_failure(kt.CallLost())


def begin_all(work, total, now=0.0):
    return [work.begin(item) for item in iter(lambda: work.upcoming(total, now), None)]


def test_a_pause_and_the_retries_used_outlast_the_gateway_and_its_clock():
    work = Worklist(0)
    slow, asked = begin_all(work, 2)
    work.fail(slow, pack_failure(overran(1)), SETTINGS, now=100)
    work.fail(asked, pack_failure(kt.Retry(after=60)), SETTINGS, now=100)
    work = Worklist.load(work.checkpoint(1, now=101), 0, now=0)
    assert (work.upcoming(2, now=2.9), work.paused(now=2.9)) == (None, 2)
    [slow], [], [asked] = (begin_all(work, 2, now) for now in (7, 58.9, 59))
    for number in slow, asked:
        work.fail(number, LOST, SETTINGS, now=59)
    assert (work.take_outcomes(), work.paused(now=59)) == ([(0, True, LOST)], 1)


def test_an_attempt_keeps_the_stamp_under_which_it_first_lost_its_gateway():
    work = Worklist(0)
    for total, stamp in (2, 10), (3, 20), (3, 30):
        begin_all(work, total)
        work = Worklist.load(work.checkpoint(stamp, 0), 0, 0)
    assert (work.open, work.since, work.stamp) == ({1: 0, 2: 1, 3: 2}, {1: 10, 2: 10, 3: 20}, 30)
    after_a_cancel = Worklist.load(work.checkpoint(40, 0), 1, 0)
    assert not after_a_cancel.open and begin_all(after_a_cancel, 3) == [4, 5, 6]


def test_an_item_that_was_cancelled_has_all_its_retries_again():
    work = Worklist(0)
    work.fail(*begin_all(work, 1), LOST, SETTINGS, now=0)
    work = Worklist.load(work.checkpoint(1, now=8), 1, now=8)
    work.fail(*begin_all(work, 1, now=8), LOST, SETTINGS, now=8)
    assert (work.take_outcomes(), work.paused(now=8)) == ([], 1)


def test_no_item_is_begun_while_too_many_wait(monkeypatch):
    monkeypatch.setattr(worklist, "WAITING_LIMIT", 2)
    work = Worklist(0)
    for number in begin_all(work, 2):
        work.fail(number, LOST, SETTINGS, now=0)
    assert (begin_all(work, 3), len(begin_all(work, 3, now=8))) == ([], 3)


@pytest.mark.parametrize("seed", range(10))
def test_each_item_has_one_outcome_and_each_attempt_a_number_of_its_own(seed):
    dice, work, outcomes, numbers, now = random.Random(seed), Worklist(0), [], [], 0
    while len(outcomes) < 100:
        now += 1
        numbers += begin_all(work, min(5 * now, 100), now)
        for number in dice.sample(sorted(work.open), (len(work.open) + 1) // 2):
            match dice.randrange(3):
                case 0:
                    work.put_back(number)
                case 1:
                    work.fail(number, LOST, SETTINGS, now)
                case 2:
                    work.succeed(number, b"")
        outcomes += work.take_outcomes()
        before, work = work.open, Worklist.load(work.checkpoint(now, now), 0, now)
        assert work.open == before
    assert sorted(outcome.item for outcome in outcomes) == list(range(100))
    assert numbers == sorted(set(numbers)) and not work.open and work.upcoming(100, now + 99) is None
