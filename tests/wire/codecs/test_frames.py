import datetime as dt
import decimal
import subprocess
import sys
import threading

import msgpack
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from aiokt.wire.codecs import decode, encode, frames, packed
from aiokt.wire.codecs.extensions import Tag, Writer
from aiokt.wire.errors import SerializationError

pytestmark = pytest.mark.filterwarnings("error")

TIMES = pd.to_datetime(["2024-10-27 00:30", "2024-10-27 01:30", None])
COLUMNS = {
    "int": np.array([1, 2, 2**64 - 1], "u8"),
    "float": np.array([1.5, np.nan, -np.inf], "f4"),
    "complex": np.array([1j, 2, 3]),
    "bool": np.array([True, False, True]),
    "mixed": np.array([1, "1", decimal.Decimal(1)], object),
    "missing": np.array([None, np.nan, pd.NA], object),
    "text_objects": np.array(["a", "b", None], object),
    "time_objects": np.array([pd.Timestamp("2024"), dt.datetime(2025, 1, 1), pd.NaT], object),
    "cells": pd.Series([(1, 2), pd.Period("2024-03", "M"), pd.Interval(0, 1.5, "both")]).to_numpy(),
    "seconds": TIMES.as_unit("s"),
    "zoned": TIMES.tz_localize("UTC").tz_convert("Europe/Zurich"),
    "offset": TIMES.tz_localize(dt.timezone(dt.timedelta(hours=2))).as_unit("ms"),
    "durations": TIMES - TIMES[0],
    "periods": TIMES.to_period("Q-FEB"),
    "categories": pd.Categorical(["b", None, "a"], ["z", "b", "a"], ordered=True),
    "object_categories": pd.Categorical.from_codes([0, 1, 0], pd.Index(["a", "b"], dtype=object)),
    "spans": pd.interval_range(pd.Timestamp("2024", tz="UTC"), periods=3).array,
    "bins": pd.cut([1, 5, 9], 2),
    "intervals": pd.arrays.IntervalArray.from_tuples([(0, 1), None, (2, 3)], "left"),
    "Int": pd.array([2**62 + 1, None, 3], "Int64"),
    "Float": pd.array([0.5, None, 1], "Float32"),
    "boolean": pd.array([True, None, False], "boolean"),
    "default_text": pd.Series(["é", None, ""]).array,
    "python_text": pd.array(["é", None, ""], "string[python]"),
    "arrow_text": pd.array(["é", None, ""], "string[pyarrow]"),
    "arrow": pd.array([1, None, 3], "int8[pyarrow]"),
    "arrow_string": pd.array(["a", None, "b"], pd.ArrowDtype(pa.string())),
}
FRAME = pd.DataFrame({name: pd.Series(values, dtype=values.dtype) for name, values in COLUMNS.items()})
INDEXES = {
    "range": pd.RangeIndex(9, 0, -3, name=("a", 1)),
    "repeated": pd.Index([1, 1, None], dtype=object),
    "tuples": pd.Index([(1, 2), (3, 4), (5, 6)], tupleize_cols=False),
    "multi": pd.MultiIndex.from_arrays([["b", "a", None], TIMES, range(3)], names=["x", None, 3]),
    "days": pd.date_range("2024-03-30", periods=3, tz="Europe/Zurich", name="day"),
    "business": pd.date_range("2024-03-29", periods=3, freq="-2B"),
    "steps": pd.timedelta_range(0, periods=3, freq="90s"),
    **{name: pd.Index(values, dtype=values.dtype) for name, values in COLUMNS.items()},
}


def echo(value, **options):
    return decode(encode(value, "msgpack", **options), "msgpack")


def check(frame):
    back = echo(frame)
    pd.testing.assert_frame_equal(
        back, frame, check_exact=True, check_index_type=True, check_column_type=True
    )
    assert repr(back.to_numpy(object).tolist()) == repr(frame.to_numpy(object).tolist())
    assert back.attrs == frame.attrs
    return back


def test_every_kind_of_column():
    for frame in FRAME, FRAME[1:], FRAME[::-1], FRAME[:0], FRAME[[]], pd.DataFrame(), pd.concat([FRAME] * 2):
        check(frame)


@pytest.mark.parametrize("name", INDEXES)
def test_every_kind_of_label(name):
    index = INDEXES[name]
    back = check(pd.DataFrame(np.eye(3), index, index))
    assert repr((back.index, back.columns)) == repr((index, index))
    series = pd.Series([1, 2, 3], index, name=(name, 1))
    pd.testing.assert_series_equal(echo(series), series, check_index_type=True)


def test_attrs_and_flags():
    frame = FRAME.set_flags(allows_duplicate_labels=False)
    frame.attrs = {"unit": ("m", 2)}
    check(frame)
    back = echo(frame["int"])
    assert (back.attrs, back.flags.allows_duplicate_labels) == (frame.attrs, False)


@pytest.mark.parametrize("inline", [False, True])
def test_a_frame_can_be_written_to_without_changing_the_original(inline):
    frame = FRAME.take(np.arange(9000) % 3).reset_index(drop=True).drop(columns=["cells", "time_objects"])
    original, back = frame.copy(), echo(frame, inline=inline)
    for number in range(frame.shape[1]):
        back.iloc[0, number] = frame.iloc[2, number]
    assert back.iloc[:1].equals(frame.iloc[2:3].reset_index(drop=True))
    assert frame.equals(original)
    wide = echo(pd.DataFrame(np.eye(150)))
    wide["more"] = 1  # With no warning that it is fragmented.


def test_big_columns_go_uncopied_and_slices_alone():
    numbers = np.arange(20_000)
    frame = pd.DataFrame({"n": numbers, "text": pd.array(numbers.astype(str), "string[pyarrow]")})
    parts = encode(frame, "msgpack")[1:]
    assert any(np.shares_memory(np.asarray(part), frame["n"].to_numpy()) for part in parts)
    piece = frame.set_index([-numbers, np.where(numbers % 2, numbers, np.nan)]).iloc[5000:5010]
    assert len(encode(piece, "msgpack", inline=True)) < 2000
    check(piece)


def test_a_pandas_with_no_str_dtype_gets_objects(monkeypatch):
    monkeypatch.setattr(frames, "_HAS_STR_DTYPE", False)
    for storage in "python", "pyarrow":
        back = echo(pd.Series(["a", None], dtype=pd.StringDtype(storage, np.nan)))
        pd.testing.assert_series_equal(back, pd.Series(["a", np.nan], dtype=object))


class OwnFrame(pd.DataFrame):
    pass


HOLIDAYS = pd.offsets.CustomBusinessDay(holidays=["2024-01-02"])


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (pd.DataFrame({"a": 1, "b": [1, threading.Lock()]}), r"result\.iloc\[:, 1\]\.flat\[1\] .*lock"),
        (pd.Series(pd.arrays.SparseArray([0, 1])), r"result\.values .*SparseArray"),
        (OwnFrame(), "OwnFrame"),
        (pd.Series(0, pd.date_range("2024", periods=3, freq=HOLIDAYS)), r"result\.index .*its freq"),
        (pd.date_range("2024", periods=3, freq=pd.DateOffset(months=1)), "its freq"),
        (pd.Series(TIMES.tz_localize("UTC").tz_convert("dateutil/Europe/Zurich")), "its time zone"),
    ],
)
def test_what_would_change_is_refused(value, message):
    with pytest.raises(SerializationError, match=message):
        encode(value, "msgpack")


@pytest.mark.parametrize("value", [FRAME, FRAME["int"], pa.table({"a": [1]})])
def test_json_has_no_tables(value):
    with pytest.raises(SerializationError, match='serialization="msgpack"'):
        encode(value, "json")


def text_fields(offsets, data=b"ab"):
    return {
        "offsets": np.array(offsets),
        "data": np.frombuffer(data, "u1"),
        "mask": np.zeros(2, bool),
        "nan": False,
    }


@pytest.mark.parametrize(
    ("kind", "fields", "message"),
    [
        ("index", {"name": None, "values": range(10**15)}, "cannot be made of this range"),
        ("index", {"name": None, "values": np.eye(2)}, "cannot be made of this ndarray"),
        ("categorical", {"codes": np.array([5]), "categories": pd.Index([1]), "ordered": False}, "codes"),
        ("multi_index", {"names": [0], "levels": [pd.Index([1])], "codes": [np.array([5])]}, "code max"),
        ("multi_index", {"names": [0], "levels": [pd.RangeIndex(10**15)], "codes": [np.array([0])]}, "Range"),
        ("masked", {"values": np.arange(3), "mask": np.zeros(1, bool)}, "shape"),
        ("zoned", {"utc": TIMES.to_numpy(), "tz": "dateutil/UTC"}, "time zone"),
        ("utf8", text_fields([0, 99, 2]), "offsets"),
        ("utf8", text_fields([0, 1, 2], b"\xff\xff"), "UTF8"),
        (
            "frame",
            {"columns": pd.Index([0]), "index": pd.RangeIndex(10**15), "iloc": [np.zeros(1)]}
            | {"attrs": {}, "duplicates": True},
            "[Ll]ength",
        ),
    ],
)
def test_unsound_fields_are_refused(kind, fields, message):
    document = packed.pack([msgpack.ExtType(Tag.PANDAS, b""), kind, Writer(True).run(fields, "fields")])
    with pytest.raises(SerializationError, match=message):
        decode(document, "msgpack")


def test_a_receiver_imports_only_what_a_value_needs(tmp_path):
    plain = FRAME[["time_objects", "arrow_text", "default_text", "zoned"]]
    for name, value in {"plain": plain, "arrow": FRAME[["arrow"]]}.items():
        (tmp_path / name).write_bytes(encode(value, "msgpack"))
    script = """
import pathlib, sys
from aiokt.wire.codecs import decode, encode

def receive(name):
    try:
        return decode(pathlib.Path(name).read_bytes(), "msgpack")
    except Exception as error:
        return f"{type(error).__name__}: {error}"

decode(encode([(1,), {2}], "msgpack"), "msgpack")
assert not {"pandas", "pyarrow"} & set(sys.modules)
sys.modules.update(pandas=None, pyarrow=None)
print(receive("plain"))
del sys.modules["pandas"]
print(receive("plain").to_dict("list"))
print(receive("arrow"))
"""
    output = subprocess.check_output(
        [sys.executable, "-X", "utf8", "-c", script], cwd=tmp_path, encoding="utf-8"
    )
    no_pandas, received, no_pyarrow = output.splitlines()
    assert "SerializationError: Cannot decode the value: it needs pandas, which the receiver" in no_pandas
    assert received == repr(plain.to_dict("list"))
    assert "it needs pyarrow, which the receiver" in no_pyarrow
