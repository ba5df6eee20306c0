"""Which runs of pods stay on record, when a pod ends between two passes."""

import pytest

from aiokt.wire.protocol.endpoints import Caller
from aiokt.wire.schema.resuming import Holdings
from aiokt_gateway.control.lives import PodLives
from aiokt_gateway.control.records import Record
from aiokt_gateway.routing.destination import Destination


def answering(life):
    pod = Destination("pod", Caller())
    pod.take_holdings(life, Holdings())
    return pod


@pytest.mark.parametrize(("calls", "while_unheard", "lost_at"), [(0, (), 0), (1, ("pod/one",), 99)])
def test_a_pod_that_starts_afresh_leaves_a_doubt_only_if_it_had_calls(calls, while_unheard, lost_at):
    lives, first = PodLives(lambda: 99), answering("one")
    record = lives.update(Record.new(ephemeral=False), [first], [])
    first.in_flight = calls
    lives.end(first)
    record = lives.update(record, [Destination("pod", Caller())], [])
    assert record.lives == while_unheard
    record = lives.update(record, [answering("two")], [])
    assert (record.lives, record.lost_at) == (("pod/two",), lost_at)
