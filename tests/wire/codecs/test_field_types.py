"""The types that pydantic can serialize arrive equal, in a model and by themselves."""

import collections
import dataclasses
import datetime
import fractions
import ipaddress
import re
import threading
import zoneinfo
from typing import Annotated, Any

import msgpack
import pydantic
import pytest

from aiokt.wire.codecs import decode, encode
from aiokt.wire.errors import SerializationError


def echo(value):
    return decode(encode(value, "msgpack"), "msgpack")


@pytest.mark.parametrize(
    ("kind", "given"),
    [
        (pydantic.HttpUrl, "https://example.com/a?b=c"),
        (pydantic.AnyUrl, "s3://bucket/key"),
        (pydantic.PostgresDsn, "postgres://ada:pw@one:1,two:2/db"),
        (pydantic.SecretStr, "hunter2"),
        (pydantic.SecretBytes, b"\xff"),
        (pydantic.ByteSize, "1KiB"),
        (pydantic.IPvAnyAddress, "::1"),
        (pydantic.IPvAnyNetwork, "10.0.0.0/8"),
        (ipaddress.IPv4Interface, "10.0.0.1/8"),
        (re.Pattern, re.compile("a+", re.IGNORECASE)),
        (fractions.Fraction, "1/3"),
        (zoneinfo.ZoneInfo, "Europe/Zurich"),
        (pydantic.AwareDatetime, "2020-01-01T00:00:00+02:00"),
    ],
)
def test_a_library_type(kind, given):
    model = pydantic.create_model("Holder", one=(kind, ...), many=(dict[str, list[kind]], ...))
    value = model(one=given, many={"key": [given]})
    assert echo(value) == value and echo(value.one) == value.one


class Point:
    def __init__(self, text):
        self.x, self.y = map(float, text.split())


Written = Annotated[
    Point, pydantic.PlainValidator(Point), pydantic.PlainSerializer(lambda point: f"{point.x:g} {point.y:g}")
]


class Route(pydantic.BaseModel, frozen=True, strict=True, arbitrary_types_allowed=True):
    stops: list[Written] = pydantic.Field(alias="via")
    end: Point
    name: Annotated[str, pydantic.AfterValidator(lambda name: name + "!")]
    anything: Any = None

    @pydantic.field_validator("end", mode="before")
    @classmethod
    def read(cls, text):
        return Point(text)

    @pydantic.field_serializer("end")
    def write(self, point):
        return f"{point.x} {point.y}"


class Spot(pydantic.RootModel[Written]):
    pass


def test_a_field_goes_through_its_own_serializer_and_the_others_are_not_validated_again():
    back = echo(Route(via=["1 2"], end="3 4", name="a"))
    assert (vars(back.stops[0]), back.end.y, back.name) == ({"x": 1, "y": 2}, 4, "a!")
    assert back.model_fields_set == {"stops", "end", "name"}
    assert echo(Spot("5 6")).root.x == 5


def test_a_field_that_would_not_come_back_the_same_is_refused():
    with pytest.raises(SerializationError, match=r"result\.stops\[0\] .*Point"):
        echo(Route(via=["1.23456789 2"], end="3 4", name="a"))
    with pytest.raises(SerializationError, match=r"result\.anything .*lock"):
        echo(Route(via=[], end="3 4", name="a", anything=threading.Lock()))


def test_a_sender_cannot_have_another_class_constructed():
    document = msgpack.packb([msgpack.ExtType(54, b""), "dataclasses", "InitVar", [1]])
    assert dataclasses.InitVar(1)
    with pytest.raises(SerializationError, match="no such value type"):
        decode(document, "msgpack")


def test_torchs_small_values():
    torch = pytest.importorskip("torch")
    for value in torch.Size([1, 2]), torch.Size(), torch.bfloat16, torch.float32, torch.device("cuda:1"):
        assert (type(echo(value)), echo(value)) == (type(value), value)


def test_pandas_scalars():
    pandas = pytest.importorskip("pandas")
    zones = None, "UTC", "Europe/Zurich", datetime.timezone(datetime.timedelta(hours=2))
    times = [pandas.Timestamp("2024-10-27 04:30:00.000000001", tz=zone) for zone in zones]
    value = [*times, pandas.Timestamp("2024"), pandas.Timedelta(1), pandas.NaT, pandas.NA]
    assert repr(echo(value)) == repr(value)


@dataclasses.dataclass
class Output(collections.OrderedDict):
    loss: float | None = None
    logits: bytes | None = None

    def __post_init__(self):
        self["logits"] = self.logits


def test_a_dataclass_that_is_a_dict_too_keeps_its_items_and_sends_each_once():
    output = Output(logits=bytes(100_000))
    output["more"] = (1, 2)
    payload = encode(output, "msgpack")
    back = decode(payload, "msgpack")
    assert (back, list(back.items()), len(payload)) == (output, list(output.items()), 2)
