"""`kt.report` away from a worker."""

import fractions
import math

import numpy as np
import pytest

import aiokt as kt
from aiokt.wire.schema.checks import check_spec
from aiokt.wire.schema.reported_load import ReportedLoad
from aiokt.wire.schema.spec import Code, ServiceSpec, Serving, Target


@pytest.mark.parametrize("load", [0, 12, 0.8, np.float32(0.5), np.int64(3), fractions.Fraction(1, 3)])
def test_any_number_will_do(load):
    assert kt.report(load=load) is None
    assert type(ReportedLoad.parse([load, 0]).load) is float  # as msgpack needs


@pytest.mark.parametrize("load", [-0.1, math.nan, math.inf, np.float32("nan"), 1e300, 10**400])
def test_a_load_that_would_spoil_a_sum_is_refused_by_the_worker_and_by_the_gateway(load):
    with pytest.raises(ValueError, match="load must be from 0"):
        kt.report(load=load)
    for note in [load, 0], [0.5, load]:
        with pytest.raises(ValueError, match="load must be from 0"):
            ReportedLoad.parse(note)


@pytest.mark.parametrize("load", [None, "0.8", True, [0.8]])
def test_what_is_no_number_is_refused(load):
    with pytest.raises(TypeError, match="load must be a number"):
        kt.report(load=load)


def double(load):
    kt.report(load=load)
    return 2 * load


@pytest.mark.anyio
async def test_a_target_in_this_process_is_checked_as_in_a_worker():
    remote = kt.testing.handle(double)
    assert await remote(2) == 4
    with pytest.raises(ValueError, match="load must be from 0"):
        await remote(-1)
    await remote.teardown()


@pytest.mark.parametrize("kind", ["app", "pool"])
def test_a_service_that_could_never_report_is_refused(kind):
    with pytest.raises(ValueError, match=r"needs kt\.report"):
        check_spec(ServiceSpec(Code(Target(kind, "x")), serving=Serving(balance="reported")))
