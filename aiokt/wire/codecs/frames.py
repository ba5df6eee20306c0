"""pandas' values, each as a kind and named fields that are simpler values. Imported only when one is met.

They do not go through Arrow, whose conversion changes labels, objects and missing values.
"""

import datetime
import importlib.util
import itertools
import zoneinfo
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from aiokt.wire.codecs import libraries
from aiokt.wire.codecs.lowering import Refusal

Fields = dict[str, Any]

_MAX_BLOCKS = 64  # pandas warns of a frame with over 100 separate columns.
_FEW_LABELS = 1000
# Before 2.3, pandas holds ordinary text as objects.
_HAS_STR_DTYPE = tuple(map(int, pd.__version__.split(".")[:2])) >= (2, 3)
_MASKED = {"b": pd.arrays.BooleanArray, "f": pd.arrays.FloatingArray} | dict.fromkeys(
    "iu", pd.arrays.IntegerArray
)


def split(value: Any) -> tuple[str, Fields] | None:
    """A frame's `iloc` is a list of its columns' values."""
    kind = type(value)
    if kind is pd.DataFrame:
        columns = [_values(column) for _, column in value.items()]
        return "frame", {"columns": value.columns, **_shared_fields(value), "iloc": columns}
    if kind is pd.Series:
        return "series", {"name": value.name, **_shared_fields(value), "values": _values(value)}
    if kind is pd.RangeIndex:
        return "range_index", {"name": value.name, "steps": range(value.start, value.stop, value.step)}
    if kind is pd.MultiIndex:
        return "multi_index", _split_multi_index(value)
    if kind is pd.DatetimeIndex or kind is pd.TimedeltaIndex:
        return "index", {"name": value.name, "values": _values(value), "freq": _frequency(value.freq)}
    if kind in (pd.Index, pd.CategoricalIndex, pd.IntervalIndex, pd.PeriodIndex):
        return "index", {"name": value.name, "values": _values(value)}
    if kind is pd.Interval:
        return "interval", {"left": value.left, "right": value.right, "closed": value.closed}
    if kind is pd.Period:
        return "period", {"ordinal": value.ordinal, "dtype": pd.PeriodDtype(value.freq).name}
    return _split_array(kind, value)


def _split_array(kind: type, array: Any) -> tuple[str, Fields] | None:
    if kind is pd.Categorical:
        categories = array.categories
        if type(categories) is pd.RangeIndex and len(categories) > _labels_for(array):
            categories = pd.Index(categories.to_numpy(), name=categories.name)
        return "categorical", {"codes": array.codes, "categories": categories, "ordered": array.ordered}
    if kind in _MASKED.values():
        dtype = array.dtype.numpy_dtype
        return "masked", {"values": array.to_numpy(dtype, na_value=dtype.type(0)), "mask": array.isna()}
    if kind is pd.arrays.DatetimeArray and array.tz is not None:
        return "zoned", {"utc": np.asarray(array.tz_convert(None)), "tz": _zone(array.tz)}
    if kind is pd.arrays.PeriodArray:
        return "periods", {"ordinals": array.asi8, "dtype": array.dtype.name}
    if kind is pd.arrays.IntervalArray:
        return "intervals", {
            "left": _values(array.left),
            "right": _values(array.right),
            "closed": array.closed,
        }
    if kind is pd.arrays.ArrowExtensionArray:
        return "arrow", {"values": array.__arrow_array__()}
    if isinstance(array, pd.api.extensions.ExtensionArray) and type(array.dtype) is pd.StringDtype:
        nan = array.dtype.na_value is not pd.NA
        if array.dtype.storage == "python":
            return "strings", {"values": array.to_numpy(object, na_value=None), "nan": nan}
        return "utf8", {**_split_utf8(array.__arrow_array__()), "nan": nan}
    return None


def _shared_fields(value: Any) -> Fields:
    return {"index": value.index, "attrs": value.attrs, "duplicates": value.flags.allows_duplicate_labels}


def _values(column: Any) -> Any:
    """What a series or an index holds: an array of NumPy's or of pandas'."""
    if not isinstance(column.dtype, np.dtype):
        return column.array
    if not _is_column(values := column.to_numpy()):
        raise Refusal(f"it has a column of dtype {values.dtype}")
    return values


def _is_column(values: Any) -> bool:
    if type(values) is np.ndarray:
        return values.ndim == 1 and values.dtype.kind in "biufcmMO"
    return isinstance(values, pd.api.extensions.ExtensionArray)


def _labels_for(codes: Any) -> int:
    """How many labels are in proportion to the codes that choose among them."""
    return max(len(codes), _FEW_LABELS)


def _split_multi_index(index: Any) -> Fields:
    levels, codes = list(index.levels), list(index.codes)
    for number, level in enumerate(levels):
        # A slice has the levels of the whole. remove_unused_levels() would change their order.
        if len(level) > _labels_for(index):
            old = codes[number]
            used = np.unique(old[old >= 0])
            levels[number], codes[number] = (
                level.take(used),
                np.where(old < 0, -1, np.searchsorted(used, old)),
            )
    return {"names": list(index.names), "levels": levels, "codes": codes}


def _split_utf8(chunks: Any) -> Fields:
    """Arrow's layout in NumPy's arrays, since a receiver need not have pyarrow for text."""
    mask = np.asarray(chunks.is_null(), bool)
    if not len(chunks):
        return {"offsets": np.zeros(1, "i8"), "data": np.zeros(0, "u1"), "mask": mask}
    chunks = chunks.cast("large_string")
    array = chunks.chunk(0) if chunks.num_chunks == 1 else chunks.combine_chunks()
    _, offsets, data = array.buffers()
    offsets = np.frombuffer(offsets, "i8", len(array) + 1, 8 * array.offset)
    data = np.frombuffer(data or b"", "u1")[offsets[0] : offsets[-1]]
    return {"offsets": offsets - offsets[0] if offsets[0] else offsets, "data": data, "mask": mask}


def _frequency(offset: Any) -> str | None:
    if offset is None:
        return None
    try:
        if pd.tseries.frequencies.to_offset(offset.freqstr) == offset:
            return str(offset.freqstr)
    except ValueError:
        pass
    raise Refusal(
        f"no name stands for its freq, {offset}", 'Set freq to None, or use serialization="pickle".'
    )


def _zone(zone: datetime.tzinfo) -> datetime.tzinfo | str:
    """A zone of pytz goes by its name, of which pandas 2 makes the same again."""
    if isinstance(zone, zoneinfo.ZoneInfo | datetime.timezone):
        return zone
    if key := getattr(zone, "zone", None):
        return str(key)
    if (offset := zone.utcoffset(None)) is not None:
        return datetime.timezone(offset)
    raise Refusal(f"its time zone is {zone}", "Convert it to a zoneinfo.ZoneInfo with tz_convert.")


def build(kind: str, fields: Fields) -> Any:
    return _BUILDERS[kind](**fields)


# pandas makes an array of whatever it is given, so that a range of a few bytes could fill the memory.


def _column(values: Any) -> Any:
    if not _is_column(values):
        raise TypeError(f"a column cannot be made of this {type(values).__name__}")
    return values


def _index(index: Any) -> Any:
    if not isinstance(index, pd.Index):
        raise TypeError(f"a {type(index).__name__} is in the place of an index")
    return index


def _labels(index: Any, codes: Any) -> Any:
    if type(_index(index)) is pd.RangeIndex and len(index) > _labels_for(codes):
        raise ValueError("a RangeIndex of labels is longer than its codes")
    return index


def _bare_series(values: Any, index: Any) -> Any:
    return pd.Series(_column(values), index, values.dtype, copy=False)  # The dtype keeps objects as they are.


def _finish(value: Any, attrs: Any, duplicates: bool) -> Any:
    value.attrs = dict.copy(attrs)
    value.flags.allows_duplicate_labels = duplicates
    return value


def _build_frame(columns: Any, index: Any, iloc: list[Any], attrs: Any, duplicates: bool) -> Any:
    rows = pd.RangeIndex(len(_index(index)))
    series = {number: _bare_series(values, rows) for number, values in enumerate(list.copy(iloc))}
    frame = pd.DataFrame(series, rows, copy=len(series) > _MAX_BLOCKS)
    frame.index, frame.columns = index, _index(columns)
    return _finish(frame, attrs, duplicates)


def _build_series(name: Any, index: Any, values: Any, attrs: Any, duplicates: bool) -> Any:
    series = _bare_series(values, _index(index))
    series.name = name
    return _finish(series, attrs, duplicates)


def _build_index(name: Any, values: Any, freq: str | None = None) -> Any:
    index = pd.Index(_column(values), values.dtype, copy=False, name=name, tupleize_cols=False)
    return index if freq is None else type(index)(index, freq=freq)


def _build_multi_index(names: list[Any], levels: list[Any], codes: list[Any]) -> Any:
    levels = [_labels(level, _column(numbers)) for level, numbers in zip(levels, codes, strict=True)]
    return pd.MultiIndex(levels, codes, names=list.copy(names))


def _build_categorical(codes: Any, categories: Any, ordered: bool) -> Any:
    return pd.Categorical.from_codes(_column(codes), _labels(categories, codes), ordered)


def _build_zoned(utc: Any, tz: Any) -> Any:
    if not isinstance(tz, datetime.tzinfo):
        tz = zoneinfo.ZoneInfo(tz).key  # pandas would take the path of any file.
    index = pd.DatetimeIndex(_column(utc), copy=False).tz_localize("UTC").tz_convert(tz)
    return index.array.copy()  # An index's own array is read-only.


def _build_intervals(left: Any, right: Any, closed: str) -> Any:
    return pd.arrays.IntervalArray.from_arrays(
        _column(left), _column(right), closed
    ).copy()  # Or its ends are read-only.


def _string_dtype(storage: str, nan: bool) -> Any:
    return pd.StringDtype(storage, np.nan) if nan else pd.StringDtype(storage)


def _build_strings(values: Any, nan: bool) -> Any:
    if nan and not _HAS_STR_DTYPE:
        return _build_strings(values, False).to_numpy(object, na_value=np.nan)
    return pd.array(_column(values), _string_dtype("python", nan))


def _build_utf8(offsets: Any, data: Any, mask: Any, nan: bool) -> Any:
    if [_column(array).dtype for array in (offsets, data, mask)] != ["i8", "u1", "?"]:
        raise TypeError("text needs offsets, bytes and a mask")
    in_bounds = len(offsets) == len(mask) + 1 and offsets[0] == 0 and offsets[-1] == len(data)
    if not in_bounds or (offsets[1:] < offsets[:-1]).any():
        raise ValueError("the offsets of a column of text do not match its data")
    if importlib.util.find_spec("pyarrow") is None or (nan and not _HAS_STR_DTYPE):
        view = memoryview(data)
        texts = np.array([str(view[a:b], "utf-8") for a, b in itertools.pairwise(offsets.tolist())], object)
        texts[mask] = None
        return _build_strings(texts, nan)
    pa = libraries.require("pyarrow")
    # Copies, which the sender cannot change once they have been checked.
    buffers = np.packbits(~mask, bitorder="little"), offsets.copy(), data.copy()
    array = pa.Array.from_buffers(pa.large_string(), len(mask), [pa.py_buffer(part) for part in buffers])
    array.validate(full=True)
    return _string_dtype("pyarrow", nan).__from_arrow__(array)


_BUILDERS: dict[str, Callable[..., Any]] = {
    "frame": _build_frame,
    "series": _build_series,
    "index": _build_index,
    "range_index": lambda name, steps: pd.RangeIndex.from_range(steps, name),
    "multi_index": _build_multi_index,
    "interval": pd.Interval,
    "period": lambda ordinal, dtype: pd.Period(ordinal=ordinal, freq=pd.PeriodDtype(dtype).freq),
    "categorical": _build_categorical,
    "masked": lambda values, mask: _MASKED[values.dtype.kind](values, mask),
    "zoned": _build_zoned,
    "periods": lambda ordinals, dtype: pd.arrays.PeriodArray(_column(ordinals), pd.PeriodDtype(dtype)),
    "intervals": _build_intervals,
    "arrow": lambda values: pd.arrays.ArrowExtensionArray(values),
    "strings": _build_strings,
    "utf8": _build_utf8,
}
