import math

import pytest

from aiokt_gateway.clock import BELIEVED_AFTER, SteadyClock

START, YEAR = 1.8e9, 365 * 86400


class Machine:
    def __init__(self, error=0):
        self.elapsed, self.error = 0.0, error
        self.clock = SteadyClock(lambda: START + self.elapsed + self.error, lambda: self.elapsed)

    def run(self, seconds):
        """Gives how far the clock is from the truth."""
        self.clock()
        self.elapsed += seconds
        return self.clock() - START - self.elapsed


@pytest.mark.parametrize("step", [YEAR, -3600])
def test_a_brief_step_changes_nothing_and_one_that_lasts_is_followed(step):
    machine = Machine()
    machine.run(BELIEVED_AFTER)
    assert machine.clock.for_deleting() == START + BELIEVED_AFTER
    for _ in range(3):
        machine.error = step
        assert (machine.run(BELIEVED_AFTER - 1), machine.clock.is_disputed()) == (0, True)
        assert machine.clock.for_deleting() == -math.inf
        machine.error = 0
        assert (machine.run(1), machine.clock.is_disputed()) == (0, False)
    machine.error = step
    assert (machine.run(BELIEVED_AFTER), machine.clock.for_deleting()) == (step, machine.clock())


def test_a_small_step_is_followed_at_once():
    machine = Machine()
    machine.error = 2
    assert machine.run(0) == 2


def test_a_clock_that_is_wrong_at_the_start_deletes_nothing():
    machine = Machine(error=YEAR)
    machine.run(60)
    assert machine.clock.for_deleting() == -math.inf
    machine.error = 0
    machine.run(BELIEVED_AFTER - 1)
    assert machine.clock.for_deleting() == -math.inf
    assert (machine.run(1), machine.clock.for_deleting()) == (0, machine.clock())
