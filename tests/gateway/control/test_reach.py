import pytest

from aiokt_gateway.control.reach import Reach


@pytest.mark.parametrize(
    ("others", "host_answers", "excused"),
    [
        pytest.param([], True, 0, id="the only pod is frozen"),
        pytest.param([True, False], True, 0, id="frozen, while another answers"),
        pytest.param([True], False, 0, id="cut off, while another answers"),
        pytest.param([], False, 120, id="the only pod, or the gateway, is cut off"),
        pytest.param([False], True, 120, id="all are silent behind open connections"),
        pytest.param([False, False], False, 600, id="the gateway is cut off"),
    ],
)
def test_a_pod_is_blamed_only_for_the_time_that_may_be_its_own_fault(others, host_answers, excused):
    peers = set()
    for connected in [*others, False]:
        reach = Reach(peers, window=120)
        reach.succeeded()
        reach.connected = connected
    for _ in range(100):
        reach.failed(10, host_answers=host_answers)
    assert (reach.excused, reach.blamed) == (excused, 1000 - excused)


def test_neither_a_pod_that_has_gone_nor_one_that_never_came_is_an_excuse():
    peers = set()
    gone, starting, frozen = (Reach(peers, window=120) for _ in range(3))
    for reach in gone, frozen:
        reach.succeeded()
        reach.connected = False
    gone.leave()
    starting.failed(10, host_answers=False)
    frozen.failed(10, host_answers=True)
    assert (starting.blamed, frozen.blamed) == (10, 10)
