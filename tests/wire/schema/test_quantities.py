import contextlib
import datetime
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aiokt._resources import values
from aiokt.wire.schema.quantities import parse_quantity
from support.seeded import seeded

UNITS = {"": 1, "m": 1e-3, "k": 1e3, "M": 1e6, "G": 1e9, "Ki": 2**10, "Gi": 2**30, "Ei": 2**60, "E": 1e18}


@pytest.mark.parametrize(
    ("text", "amount"),
    [("500m", 0.5), ("1.5Gi", 1610612736), (".5", 0.5), ("2.", 2), ("+1e3", 1000), ("12E-1", 1.2), ("0", 0)],
)
def test_known_quantities(text, amount):
    assert parse_quantity(text) == amount


@pytest.mark.parametrize("text", ["", "Gi", "2GB", "2gi", "2K", "-1", "1 Gi", "nan", "1e999", "٣", "1\n", 2])
def test_what_kubernetes_would_refuse_is_refused(text):
    with pytest.raises(ValueError, match="not a quantity"):
        parse_quantity(text)


@seeded
@given(st.decimals(0, 10**9, places=3), st.sampled_from(list(UNITS)))
def test_a_suffix_scales_its_number(number, unit):
    assert parse_quantity(f"{abs(number)}{unit}") == pytest.approx(float(number) * UNITS[unit])


@seeded
@given(st.text("0123456789.+-eEGimk", max_size=12) | st.text())
def test_any_text_is_a_finite_amount_or_a_value_error(text):
    with contextlib.suppress(ValueError):
        assert 0 <= parse_quantity(text) < math.inf


@seeded
@given(st.floats(1e-6, 1e12) | st.integers(1, 10**12))
def test_numbers_become_quantities_of_the_same_amount(number):
    assert parse_quantity(values.cores(number, "cpus")) == pytest.approx(number)
    assert parse_quantity(values.size(number, "memory")) == pytest.approx(number * 2**30)


@seeded
@given(st.integers(0, 99), st.integers(0, 99), st.integers(0, 999))
def test_durations_add_up(hours, minutes, milliseconds):
    span = datetime.timedelta(hours=hours, minutes=minutes, milliseconds=milliseconds)
    written = values.seconds(f"{hours}H{minutes}m{milliseconds}ms", "window")
    assert written == pytest.approx(values.seconds(span, "window"))
