"""Annotations that name what only a type checker imports, written as each Python allows."""

import sys

import pytest

from support.callers import python

# Before 3.14, Python itself needs the import to accept such annotations.
STYLES = [
    pytest.param("from __future__ import annotations", id="strings"),
    pytest.param("", id="lazy", marks=pytest.mark.skipif(sys.version_info < (3, 14), reason="needs 3.14")),
]

PROGRAM = """
import dataclasses, enum, typing
import aiokt as kt

if typing.TYPE_CHECKING:
    import fractions
    from decimal import Decimal

class Day(enum.Enum):
    MONDAY = 1
    TUESDAY = 2

@dataclasses.dataclass
class Order:
    day: Day
    price: Decimal | None = None

class Line(typing.NamedTuple):
    day: Day
    price: Decimal

@kt.compute(cpus="10m")
def double(x: Decimal, unit: str.no_such_thing = "") -> fractions.Fraction:
    return x * 2

class Shop:
    def __init__(self, rate: Decimal):
        self.rate = rate

    def weekday(self, order: Order, line: Line, tip: Decimal = 0) -> list[Decimal]:
        return [order.day.value, line.day.value, order.price * self.rate]

    def echo(self, value: Order | Decimal):
        return value

    @kt.batched
    async def scale(self, xs: list[Decimal]) -> list[Decimal]:
        return [x * self.rate for x in xs]

    @kt.multiplexed
    async def _model(self, key: Decimal) -> Decimal:
        return key

    async def model(self, key: Decimal):
        return await self._model(key)

def triple(x: Decimal) -> Decimal:
    return x * 3

if __name__ == "__main__":
    assert double.deploy()(x=2) == 4
    double.teardown()
    compute = kt.Compute(cpus="10m", allowed_serialization=["msgpack", "json", "pickle"])
    shop = kt.cls(Shop).to(compute, init_args={"rate": 10})
    assert (shop.scale(2), shop.model("a")) == (20, "a")
    order = Order(Day.MONDAY, 3)
    assert shop.echo(order) == shop.echo(order, serialization="pickle") == order
    assert shop.echo(triple, serialization="pickle")(1) == 3
    as_json = {"day": 1, "price": 3}, [2, 4]
    assert shop.weekday(*as_json, serialization="json") == [1, 2, 30]
    shop.teardown()
"""


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("name", ["script.py", None], ids=["by-name", "by-value"])
def test_a_program_deploys_and_is_called(tmp_path, style, name):
    python(tmp_path, style + PROGRAM, name=name)


@pytest.mark.parametrize("style", STYLES)
def test_the_command_deploys_and_calls(kt, tmp_path, style):
    (tmp_path / "shop.py").write_text(style + PROGRAM)
    (tmp_path / "services.yaml").write_text("services:\n  shop: {cls: shop.py:Shop, init_args: {rate: 2}}\n")
    kt("deploy", "shop.py:triple")
    kt("deploy", "services.yaml")
    assert kt("call", "triple", "2").stdout == "6\n"
    assert kt("call", "shop.scale", "2").stdout == "4\n"
