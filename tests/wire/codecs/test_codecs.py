import base64
import collections
import contextlib
import dataclasses
import datetime as dt
import decimal
import enum
import functools
import json
import mmap
import pathlib
import pickle
import random
import subprocess
import sys
import threading
import tracemalloc
import uuid
import zoneinfo
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, NamedTuple, TypeVar

import msgpack
import numpy as np
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays, scalar_dtypes

from aiokt.wire import hooks
from aiokt.wire.codecs import decode, decode_call, encode, encode_call
from aiokt.wire.codecs.extensions import Tag
from aiokt.wire.codecs.lowering import MAX_DEPTH
from aiokt.wire.errors import SerializationError
from support.seeded import seeded

T = TypeVar("T")
BIG = 64 * 1024
EXACT_CODECS = ["msgpack", "pickle"]
exact_codecs = pytest.mark.parametrize("codec", EXACT_CODECS)


class Color(enum.IntEnum):
    RED = 1


class Access(enum.Flag):
    READ = 1
    WRITE = 2


class Pair(NamedTuple):
    left: object
    right: object = 0


@dataclasses.dataclass(frozen=True, slots=True)
class Point:
    x: object
    y: object = 0


@dataclasses.dataclass
class Doubler:
    n: int

    def __post_init__(self):
        self.n *= 2
        self.extra = "kept"

    @functools.cached_property
    def lock(self):
        return threading.Lock()


class Item(pydantic.BaseModel, extra="allow"):
    name: str = pydantic.Field(alias="Name")
    tags: set[int] = set()
    _secret: int = 0


class Page(pydantic.BaseModel, Generic[T]):
    items: list[T]


class Handle:
    def __init__(self, name):
        self.name = name
        self.lock = threading.Lock()

    def __aiokt_state__(self):
        return {"name": self.name}


def received(payload):
    """The payload as a channel delivers it."""
    if isinstance(payload, bytes):
        return payload
    parts = [memoryview(mmap.mmap(-1, len(part))) for part in payload]
    for part, sent in zip(parts, payload, strict=True):
        part[:] = sent
    return parts


def echo(value, codec="msgpack"):
    return decode(received(encode(value, codec)), codec)


def tagged(tag, *fields):
    return msgpack.packb([msgpack.ExtType(tag, b""), *fields])


def nested(depth, wrap=lambda value: [value]):
    return functools.reduce(lambda value, _: wrap(value), range(depth), 0)


VALUES = [
    *(None, True, -0.0, float("inf"), 2**64, -(2**63) - 1, 10**100, 1 + 2j, range(1, 9, 2)),
    *("\ud800 \udcff \ud83d\ude00", b"\xc7\x00\x01", bytearray(b"a"), [bytearray(b"a")] * 9),
    *((), (1, (2, [3])), {1}, frozenset({(1, 2)}), [(1, 2)] * 9, [{"a": (1,)}] * 9, [[b"a"]] * 9),
    *({1: 2, None: 3, 2**70: 4, 1.5: 5}, {(1, 2): {b"k": 1}}, [{(1,): 1}] * 9, {Color.RED: 1}),
    collections.OrderedDict(b=1, a=2),
    collections.Counter("aab"),
    collections.defaultdict(list, a=[1]),
    collections.deque([1, (2,)], maxlen=3),
    dt.datetime(2024, 11, 3, 1, 30, fold=1, tzinfo=zoneinfo.ZoneInfo("America/New_York")),
    dt.datetime(1, 1, 1, tzinfo=dt.UTC),
    dt.time(1, 2, 3, 4, dt.timezone(dt.timedelta(hours=-3), "X")),
    *(dt.date.max, dt.timedelta.min, decimal.Decimal("1.50"), uuid.UUID(int=5)),
    *(pathlib.Path("a/\udcff"), pathlib.PureWindowsPath("c:/a")),
    *(Color.RED, Access.READ | Access.WRITE, Pair(1, (2,)), Point(Point(1), Color.RED), {Point(1): 1}),
    *(Item(Name="a", tags={1}, more=2), Page[Item](items=[Item(Name="b")])),
    *(np.float64(1.5), np.bool_(True), np.str_("é"), np.str_(""), np.datetime64("2020-01-01")),
]
ARRAYS = [
    np.arange(6, dtype=">i2").reshape(2, 3),
    np.asfortranarray(np.arange(24.0).reshape(2, 3, 4)),
    np.arange(100_000)[::-2],
    np.arange(9)[::2],
    np.broadcast_to(np.arange(3), (2, 3)),
    np.array(3),
    np.empty((0, 3)),
    np.frombuffer(b"read-only", "u1"),
    np.frombuffer(bytes(BIG), "u1"),
    np.array(["a", "bc"]),
    np.array(["a", "bc"], "T"),
    np.array(["2020-01-01"], "M8[D]"),
    np.array([[None, "a"], [1, 2.5]], object),
    np.ones(2, np.dtype([("a", "u1"), ("b", "f8", (2,)), ("c", [("d", "i2")])], align=True)),
]


@pytest.mark.parametrize("value", VALUES, ids=lambda value: type(value).__name__)
def test_msgpack_gives_back_what_went_in(value):
    args, kwargs = decode_call(encode_call((value,), {"k": value}, "msgpack"), "msgpack")
    for back in (echo(value), args[0], kwargs["k"]):
        assert (type(back), back, repr(back)) == (type(value), value, repr(value))


keys = st.recursive(
    st.one_of(
        st.none(),
        st.booleans(),
        st.integers(),
        st.floats(allow_nan=False),
        st.text(st.characters()),
        st.binary(),
        st.datetimes(),
        st.timedeltas(),
    ),
    lambda inner: st.lists(inner).map(tuple) | st.builds(Point, inner),
    max_leaves=4,
)
values = st.recursive(
    keys | st.binary().map(bytearray),
    lambda inner: st.lists(inner) | st.dictionaries(keys, inner) | st.builds(Pair, inner, inner),
    max_leaves=20,
)
zones = st.integers(-1439, 1439).map(lambda minutes: dt.timezone(dt.timedelta(minutes=minutes)))
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=20,
)


@seeded
@given(value=values)
def test_any_value_survives(value):
    for codec in EXACT_CODECS:  # not a parameter: drawing the values is most of the cost
        assert repr(echo(value, codec)) == repr(value)


@seeded
@given(
    value=st.one_of(
        st.decimals(),
        st.uuids(),
        st.dates(),
        st.times(),
        st.datetimes(timezones=zones),
        st.complex_numbers(),
        st.floats(),
        st.text().map(pathlib.PurePosixPath),
    )
)
def test_any_rich_scalar_survives(value):
    assert repr(echo(value)) == repr(value)


@seeded
@given(array=arrays(scalar_dtypes(), array_shapes(min_dims=0, min_side=0)), step=st.sampled_from([1, -1, 2]))
def test_any_array_survives_in_any_layout(array, step):
    array = array[::step].T if array.ndim else array
    for codec in EXACT_CODECS:
        back = echo(array, codec)
        assert (back.shape, back.dtype.name) == (array.shape, array.dtype.name)
        assert back.astype(array.dtype).tobytes() == array.tobytes()


@pytest.mark.parametrize("codec", ["msgpack", "json"])
@seeded
@given(data=st.binary() | st.text('[]{}",:0e-\\argskw').map(str.encode))
def test_any_bytes_are_a_call_or_a_serialization_error(codec, data):
    with contextlib.suppress(SerializationError):
        assert tuple(map(type, decode_call(data, codec))) == (tuple, dict)


@seeded
@given(value=json_values)
def test_plain_values_are_plain_json_and_msgpack(value):
    assert repr(json.loads(encode(value, "json"))) == repr(echo(value, "json")) == repr(value)
    assert decode(msgpack.packb([str(value)]), "msgpack") == [str(value)]
    with contextlib.suppress(OverflowError):  # plain msgpack has no integers beyond 64 bits
        assert repr(decode(msgpack.packb(value), "msgpack")) == repr(value)


@exact_codecs
@pytest.mark.parametrize("array", ARRAYS, ids=lambda array: f"{array.dtype.str}{array.shape}")
def test_arrays_come_back_equal_and_writable(codec, array):
    for back in (echo(array, codec), decode(encode(array, codec, inline=True), codec)):
        assert back.shape == array.shape and back.dtype.name == array.dtype.name
        assert np.array_equal(back, array) and back.flags.writeable


@exact_codecs
def test_big_buffers_are_not_copied_at_any_depth(codec):
    array, data = np.arange(BIG), bytes(BIG)
    value = {"a": [Point(array, (data, bytearray(BIG), b"small"))]}
    payload = encode(value, codec)
    assert len(payload) == 4 and len(payload[0]) < BIG
    assert np.shares_memory(np.asarray(payload[1]), array) and payload[2].obj is data
    parts = received(payload)
    back = decode(parts, codec)["a"][0]
    assert np.shares_memory(back.x, np.asarray(parts[1])) and np.array_equal(back.x, array)
    assert repr(back.y) == repr(value["a"][0].y)
    assert not np.shares_memory(decode(payload, codec)["a"][0].x, array)
    assert type(encode(value, codec, inline=True)) is bytes


@pytest.mark.parametrize("codec", ["msgpack", "json", "pickle", "pickle+json"])
def test_a_big_document_may_arrive_as_one_part(codec):
    value = ["x" * BIG, {"a": 1}]
    assert decode(received([encode(value, codec)]), codec) == value


@exact_codecs
def test_tensors(codec):
    torch = pytest.importorskip("torch")
    big = torch.arange(BIG, dtype=torch.bfloat16)
    for tensor in (
        big,
        torch.tensor(True),
        torch.empty(0, 2),
        torch.arange(6).view(2, 3).T,
        torch.tensor([1j]).conj(),
        torch.ones(2, requires_grad=True),
        torch.nn.Parameter(torch.ones(2)),
    ):
        back = echo(tensor, codec)
        assert (type(back), back.dtype) == (type(tensor), tensor.dtype)
        assert back.requires_grad == tensor.requires_grad
        assert torch.equal(back, tensor)
    assert np.asarray(encode(big, codec)[1]).ctypes.data == big.data_ptr()
    with pytest.raises(SerializationError, match=r"result\[0\].*on meta.*cpu\(\)"):
        encode([torch.ones(1, device="meta")], "msgpack")


def test_constructors_do_not_run_twice():
    value = Doubler(1)
    assert value.lock
    assert vars(echo(value)) == {"n": 2, "extra": "kept"}
    item = Item(Name="a")
    item._secret = 5
    assert (echo(item)._secret, echo(item).model_fields_set) == (5, {"name"})


def test_a_class_that_differs_or_is_absent():
    assert decode(tagged(Tag.DATACLASS, __name__, "Point", {"x": 1}), "msgpack") == Point(1, 0)
    with pytest.raises(SerializationError, match="has no field 'x'"):
        decode(tagged(Tag.DATACLASS, __name__, "Point", {}), "msgpack")
    with pytest.raises(SerializationError, match=r"this\.Zen.*no such dataclass"):
        decode(tagged(Tag.DATACLASS, "this", "Zen", {}), "msgpack")
    assert "this" not in sys.modules


@pytest.mark.parametrize("codec", ["msgpack", "json", "pickle", "pickle+json"])
def test_a_bad_value_is_named_by_its_place(codec):
    with pytest.raises(SerializationError, match=r"send kwargs\['cfg'\]\.y\[1\] as .*lock") as caught:
        encode_call((1,), {"cfg": Point(1, [0, threading.Lock()])}, codec)
    assert caught.value.status_code == 400
    with pytest.raises(SerializationError, match=r"send result\['a'\] as") as caught:
        encode({"a": threading.Lock()}, codec)
    assert caught.value.status_code == 500


@pytest.mark.parametrize("codec", ["msgpack", "json"])
def test_cycles_and_depth(codec):
    cycle = {"a": []}
    cycle["a"] += [cycle] * 1000
    with pytest.raises(SerializationError, match=r"args\[0\]\['a'\]\[0\] as \w+: it contains itself"):
        encode_call((cycle,), {}, codec)
    for wrap in (lambda value: [value], lambda value: {"k": value}):
        deepest = nested(MAX_DEPTH, wrap)
        assert decode_call(encode_call((deepest,), {}, codec), codec) == ((deepest,), {})
        with pytest.raises(SerializationError, match=f"more than {MAX_DEPTH} levels"):
            encode(wrap(deepest), codec)


def test_the_deepest_records_fit_too():
    for wrap in (Point, Pair, lambda value: {(1,): value}):
        document = encode(nested(MAX_DEPTH - 1, wrap), "msgpack")
        assert encode(decode(document, "msgpack"), "msgpack") == document


def test_json_writes_rich_values_as_plain_ones():
    value = Point([Color.RED, dt.date(2020, 1, 2), np.arange(2), "\udcff"], {Color.RED: Item(Name="a")})
    assert echo(value, "json") == {
        "x": [1, "2020-01-02", [0, 1], "\udcff"],
        "y": {"1": {"Name": "a", "tags": []}},
    }
    with pytest.raises(SerializationError, match=r"result\['loss'\]\[9\] as json: JSON has no nan"):
        encode({"loss": [0.0] * 9 + [float("nan")]}, "json")


@pytest.mark.parametrize("codec", ["msgpack", "json", "pickle"])
def test_handles_are_values(codec, monkeypatch):
    monkeypatch.setattr(hooks, "_handle_loader", None)
    with pytest.raises(SerializationError, match="cannot receive a handle"):
        echo(Handle("a"), codec)
    hooks.set_handle_loader(lambda state: ("loaded", state))
    assert echo([Handle("a")], codec) == [("loaded", {"name": "a"})]


def test_encoding_from_threads_and_from_inside_an_encoding():
    class Nesting:
        def __aiokt_state__(self):
            return {"inner": encode(["inner"], "msgpack")}

    assert msgpack.unpackb(encode(Nesting(), "msgpack"))[1] == {"inner": b"\x91\xa5inner"}
    sent = [[n, 2**70 + n] * 50 for n in range(400)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(echo, sent)) == sent


@pytest.mark.parametrize(
    ("body", "call"),
    [
        (b"", ((), {})),
        (b"{}", ((), {})),
        (b'{"args": null, "kwargs": {"a": 1}}', ((), {"a": 1})),
        ('\ufeff{\r\n\t"args": ["é"], "workers": [0], "restart_procs": true}\r\n'.encode(), (("é",), {})),
        ('{"args": ["é"]}'.encode("utf-16"), (("é",), {})),
    ],
)
def test_http_bodies(body, call):
    assert decode_call(body, "json") == call
    assert decode_call(body and msgpack.packb(json.loads(body)), "msgpack") == call


@pytest.mark.parametrize("call", [[1], None, {"x": 1}, {"args": "ab"}, {"kwargs": [1]}, {"kwargs": {1: 2}}])
def test_a_malformed_call_is_a_400(call):
    with pytest.raises(SerializationError, match="must look like") as caught:
        decode_call(msgpack.packb(call), "msgpack")
    assert caught.value.status_code == 400


@pytest.mark.parametrize("codec", ["msgpack", "json", "pickle", "pickle+json", "yaml"])
def test_garbage_is_a_400(codec):
    for body in (b"\xc1{", b'{"data": 1}', b"[" * 100_000):
        with pytest.raises(SerializationError) as caught:
            decode_call(body, codec)
        assert caught.value.status_code == 400


def test_kubetorch_pickle_form():
    body = json.dumps({"data": base64.b64encode(pickle.dumps({"args": ({1},), "kwargs": {}})).decode()})
    assert decode_call(body.encode(), "pickle+json") == (({1},), {})
    assert pickle.loads(base64.b64decode(json.loads(encode({1}, "pickle+json"))["data"])) == {1}


@pytest.mark.parametrize(
    "document",
    [
        b"\xdd\xff\xff\xff\xff",
        b"\xdd\x00\x01\x00\x00" * 1000 + bytes(BIG),
        b"\x91" * 100_000,
        msgpack.packb([0, msgpack.ExtType(Tag.TUPLE, b"")]),
        msgpack.packb(msgpack.ExtType(99, b"x")),
        tagged(Tag.BYTEARRAY, 10**9),
        tagged(Tag.PART, 1),
        tagged(Tag.DEQUE, [msgpack.ExtType(Tag.RANGE, b""), 10**8], None),
        tagged(Tag.ARRAY, b"", "<f8", [10**9], "C"),
        tagged(Tag.ARRAY, b"12345678", "|O", [1], "C"),
        tagged(Tag.DATACLASS, "subprocess", "Popen", {}),
    ],
    ids=range(11),
)
def test_lying_documents_allocate_little(document):
    tracemalloc.start()
    try:
        with pytest.raises(SerializationError):
            decode(document, "msgpack")
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()


def test_damaged_documents_raise_nothing_else():
    chance, refused = random.Random(0), 0
    documents = [encode(value, "msgpack", inline=True) for value in VALUES + ARRAYS]
    for _ in range(5000):
        document = bytearray(chance.choice(documents)[:500])
        document[chance.randrange(len(document))] = chance.randrange(256)
        try:
            decode(bytes(document), "msgpack")
        except SerializationError:
            refused += 1
    assert refused > 1000


def test_heavy_libraries_stay_unloaded():
    script = """
import sys
import aiokt.wire.hooks
assert "msgpack" not in sys.modules
from aiokt.wire import codecs
from aiokt.wire.codecs import failures
from aiokt.wire.codecs import declared
for codec in ("msgpack", "json"):
    codecs.decode(codecs.encode([(1,)], codec), codec)
failures.pack_failure(ValueError(object()))
assert not {"numpy", "torch", "pydantic", "cloudpickle"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
