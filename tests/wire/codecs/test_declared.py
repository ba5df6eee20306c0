from __future__ import annotations

import dataclasses
import datetime as dt
import enum
from typing import TYPE_CHECKING, Annotated, Literal, NamedTuple

import pydantic
import pytest

from aiokt.wire.codecs import decode, encode
from aiokt.wire.codecs.declared import converter

if TYPE_CHECKING:
    from collections import OrderedDict as OnlyForCheckers


class Size(enum.Enum):
    SMALL = "small"


class Span(NamedTuple):
    start: int
    end: int = 0


class User(pydantic.BaseModel):
    age: int


@dataclasses.dataclass
class Order:
    size: Size
    price: float = 0.0
    parts: list[Order] = dataclasses.field(default_factory=list)
    users: dict[int, User] = dataclasses.field(default_factory=dict)
    span: Span | None = None
    due: tuple[dt.date, Literal["am", "pm"]] | None = None
    note: OnlyForCheckers | None = None
    total: float = dataclasses.field(init=False, default=0.0)

    def __post_init__(self):
        if self.price < 0:
            raise ValueError("the price is negative")


def place(
    order: Order, plain: int = 0, *sizes: Size, user: Annotated[User | None, "x"] = None, **spans: Span
):
    pass


def test_what_json_wrote_converts_back():
    order = Order(Size.SMALL, 1.5, [Order(Size.SMALL)], {1: User(age=2)}, Span(1, 2), (dt.date.max, "am"), {})
    args, kwargs = [order, "unchecked", Size.SMALL], {"user": User(age=3), "lunch": Span(12)}
    converted = converter(place)(*decode(encode([args, kwargs], "json"), "json"))
    assert repr(converted) == repr((tuple(args), kwargs))


@pytest.mark.parametrize(
    ("order", "message"),
    [
        (3, "order must be dict, not int"),
        ({}, "order lacks the field 'size'"),
        ({"size": "huge"}, "order.size must be one of 'small', not 'huge'"),
        ({"size": "small", "prize": 1}, "order has the unknown field 'prize'"),
        ({"size": "small", "price": True}, "order.price must be float, not bool"),
        ({"size": "small", "price": 10**400}, "order.price: int too large"),
        (
            {"size": "small", "parts": [{"size": "small", "price": -1}]},
            "order.parts[0]: the price is negative",
        ),
        ({"size": "small", "users": {"1": {"age": "old"}}}, "order.users['1'].age: Input should be"),
        ({"size": "small", "due": ["soon", "am"]}, "order.due[0] is not a valid date"),
    ],
)
def test_a_bad_value_is_a_type_error_with_its_place(order, message):
    with pytest.raises(TypeError) as caught:
        converter(place)((), {"order": order})
    assert message in str(caught.value)


def test_nothing_declared_means_no_converter():
    def plain(a, b: list[int], c: OnlyForCheckers, d: OnlyForCheckers.Missing):
        pass

    assert converter(plain) is None and converter(dict) is None


def test_batched_methods_take_one_item():
    class Model:
        def predict(self, users: list[User], sizes: list[list[Size]]):
            pass

    convert = converter(Model().predict, batched=True)
    assert convert(({"age": 1}, ["small"]), {}) == ((User(age=1), [Size.SMALL]), {})
