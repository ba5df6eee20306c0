"""What msgpack lacks, as arrays of the form [tag, field, ...].

A tag is an extension with no data. The fields stay in the one document, so nothing is packed twice and
the parser never calls itself.
"""

import collections
import dataclasses
import datetime
import enum
from collections.abc import Callable
from typing import Any, NoReturn

import msgpack

from aiokt.wire import hooks
from aiokt.wire.codecs import arrays, classes, constructed, cuda, libraries, model_fields, records, scalars
from aiokt.wire.codecs.lowering import ATOMS, Lowering, Refusal, unsupported
from aiokt.wire.codecs.parts import BIG_BYTES, Incoming, Outgoing, flat
from aiokt.wire.errors import SerializationError


class Tag(enum.IntEnum):
    """The extension codes. Stored jobs hold them, so none ever changes its meaning."""

    TUPLE = 1
    SET = 2
    FROZENSET = 3
    DICT = 4
    ORDERED_DICT = 5
    COUNTER = 6
    DEFAULT_DICT = 7
    DEQUE = 8
    PART = 10
    BYTES = 11
    BYTEARRAY = 12
    INT = 20
    COMPLEX = 21
    DECIMAL = 22
    UUID = 23
    PATH = 24
    RANGE = 25
    DATETIME = 30
    DATE = 31
    TIME = 32
    TIMEDELTA = 33
    ARRAY = 40
    ARRAY_SCALAR = 41
    OBJECT_ARRAY = 42
    TENSOR = 43
    CUDA_TENSOR = 44
    SHARED_TENSOR = 45
    ARROW = 46
    PANDAS = 47
    DATACLASS = 50
    ENUM = 51
    NAMED_TUPLE = 52
    MODEL = 53
    CONSTRUCTED = 54
    HANDLE = 60


_MARKS = {tag.name: msgpack.ExtType(tag.value, b"") for tag in Tag}
_TAGS = {tag.value: tag for tag in Tag}
# Imported when the tag is read, which is before its fields: they may hold that library's small values.
_LIBRARIES = {Tag.TENSOR: "torch", Tag.CUDA_TENSOR: "torch", Tag.ARROW: "pyarrow", Tag.PANDAS: "pandas"}
_OWN_CODES = _TAGS.keys() - _LIBRARIES.keys()
_COLLECTIONS: dict[type, str] = {tuple: "TUPLE", set: "SET", frozenset: "FROZENSET"}
_MAPPINGS: dict[type, str] = {
    dict: "DICT",
    collections.OrderedDict: "ORDERED_DICT",
    collections.Counter: "COUNTER",
}
_FACTORIES = {None: None} | {kind.__name__: kind for kind in (list, dict, set, int, float, str)}
_FACTORY_NAMES = {factory: name for name, factory in _FACTORIES.items()}


class Writer(Lowering):
    codec = "msgpack"
    way_out = 'Convert it to plain data or a dataclass, or use serialization="pickle".'

    def __init__(self, inline: bool) -> None:
        self._inline = inline
        self._cuda_tensors: dict[tuple[Any, ...], tuple[int, Any]] = {}
        self.parts = Outgoing()

    def other(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind is bytes and (len(value) < BIG_BYTES or self._inline):
            return value
        if kind in _COLLECTIONS:
            return [
                _MARKS[_COLLECTIONS[kind]],
                *self.items(value, depth, "[{}]" if kind is tuple else "{{...}}"),
            ]
        name, *fields = self._fields(kind, value, depth)
        return [_MARKS[name], *fields]

    def _fields(self, kind: type, value: Any, depth: int) -> tuple[Any, ...]:
        if kind is bytes or kind is memoryview:
            return "BYTES", self._buffer(flat(memoryview(value)))
        if kind is bytearray:
            return "BYTEARRAY", self._buffer(memoryview(value))
        if kind is collections.OrderedDict and value and hasattr(value, "_metadata"):
            return "ORDERED_DICT", *self._state_dict_pairs(value, depth)
        if kind in _MAPPINGS:
            return _MAPPINGS[kind], *self._pairs(value, depth)
        if kind is collections.defaultdict and value.default_factory in _FACTORY_NAMES:
            return "DEFAULT_DICT", _FACTORY_NAMES[value.default_factory], *self._pairs(value, depth)
        if kind is collections.deque:
            return "DEQUE", self.items(value, depth), value.maxlen
        if scalar := scalars.split(value):
            return scalar
        if hasattr(kind, "__aiokt_state__"):
            return "HANDLE", self.fields(value.__aiokt_state__(), depth)
        if isinstance(value, enum.Enum):
            return "ENUM", *classes.name_of(kind), records.enum_key(value)
        if dataclasses.is_dataclass(kind):
            state = records.dataclass_state(value)
            fields = "DATACLASS", *classes.name_of(kind), self.fields(state, depth)
            if not isinstance(value, dict):
                return fields
            return *fields, self.items(value, depth), self.lower(records.own_items(value, state), depth)
        if classes.is_named_tuple(kind):
            state = dict(zip(value._fields, value, strict=True))
            return "NAMED_TUPLE", *classes.name_of(kind), self.fields(state, depth)
        if classes.is_model(kind):
            states = self._model_states(value, depth)
            return "MODEL", *records.model_name(kind), sorted(value.model_fields_set), *states
        return self._library_fields(kind, value, depth)

    def _model_states(self, model: Any, depth: int) -> list[Any]:
        fields, extra, private = records.model_states(model)
        serialized = []
        for name, held in fields.items():
            if type(held) not in ATOMS:
                try:
                    fields[name] = self.lower(held, depth + 1)
                except Refusal as refusal:
                    if not (data := [] if refusal.is_final else model_fields.serialize(model, name)):
                        refusal.steps.append((f".{name}", held))
                        raise
                    fields[name] = self.lower(data[0], depth + 1)
                    serialized.append(name)
        states: list[Any] = [fields, self.fields(extra, depth), self.fields(private, depth)]
        return [*states, serialized] if serialized else states  # Earlier releases know only the three.

    def _library_fields(self, kind: type, value: Any, depth: int) -> tuple[Any, ...]:
        if arrays.is_array(kind) and value.dtype.kind in "OT":
            items = self.items(value.ravel().tolist(), depth, ".flat[{}]")
            return "OBJECT_ARRAY", value.dtype.kind, list(value.shape), items
        if arrays.is_array(kind):
            name, (view, *layout) = "ARRAY", arrays.split_array(value)
        elif arrays.is_array_scalar(kind):
            name, (view, *layout) = "ARRAY_SCALAR", arrays.split_array(value.__array__())
        elif arrays.is_tensor(kind) and cuda.holds(value):
            return self._cuda_fields(value)
        elif arrays.is_tensor(kind):
            name, (view, *layout) = "TENSOR", arrays.split_tensor(value)
        elif arguments := constructed.split(value):
            return "CONSTRUCTED", *classes.name_of(kind), self.items(arguments, depth, "")
        else:
            return self._table_fields(kind.__module__.partition(".")[0], value, depth)
        return name, self._buffer(view), *self.items(layout, 0)

    def _table_fields(self, library: str, value: Any, depth: int) -> tuple[Any, ...]:
        if (library == "pyarrow" or classes.derives(type(value), "pyarrow", "Array")) and (
            stream := _arrow().split(value)
        ):
            kind, extensions, pieces = stream
            return "ARROW", kind, extensions, [self._buffer(piece) for piece in pieces]
        if library == "pandas" and (split := _frames().split(value)):
            kind, fields = split
            columns = (
                {"iloc": self.items(fields.pop("iloc"), depth, ".iloc[:, {}]")} if kind == "frame" else {}
            )
            return "PANDAS", kind, self.fields(fields, depth) | columns
        raise unsupported(value)

    def _cuda_fields(self, tensor: Any) -> tuple[Any, ...]:
        """Tied weights go once. Those on the CPU cannot: the first release has to read them."""
        arrays.check_dense(tensor)
        identity = arrays.tensor_identity(tensor)
        if identity in self._cuda_tensors:
            return "SHARED_TENSOR", self._cuda_tensors[identity][0]
        number = len(self._cuda_tensors)
        self._cuda_tensors[identity] = number, tensor  # While it is held, no other gets its address.
        view, *layout = cuda.split_tensor(tensor)
        return "SHARED_TENSOR", number, [_MARKS["CUDA_TENSOR"], self._buffer(view), *layout]

    def _state_dict_pairs(self, state: Any, depth: int) -> tuple[list[Any], list[Any]]:
        """`_metadata` goes as an earlier value of the first key, which the first release overwrites."""
        keys, values = self._pairs(state, depth)
        if type(keys[0]) is not str:
            return keys, values
        return [keys[0], *keys], [*self.items([state._metadata], depth, "._metadata"), *values]

    def _pairs(self, mapping: Any, depth: int) -> tuple[list[Any], list[Any]]:
        return self.items(mapping, depth, ".keys()[{}]"), list(self.entries(mapping, depth).values())

    def _buffer(self, view: memoryview) -> Any:
        number = None if self._inline or len(view) < BIG_BYTES else self.parts.add(view)
        return view if number is None else [_MARKS["PART"], number]


def _arrow() -> Any:
    from aiokt.wire.codecs import arrow

    return arrow


def _frames() -> Any:
    from aiokt.wire.codecs import frames

    return frames


def write_big_int(value: int) -> list[Any]:
    return [_MARKS["INT"], value.to_bytes(value.bit_length() // 8 + 1, "big", signed=True)]


def _dict(keys: list[Any], values: list[Any]) -> dict[Any, Any]:
    if type(keys) is not list:  # A range could be endless.
        raise TypeError("keys must be an array")
    return dict(zip(keys, values, strict=True))


def _ordered_dict(keys: list[Any], values: list[Any]) -> Any:
    built: Any = collections.OrderedDict(_dict(keys, values))
    if len(built) < len(keys) and type(keys[0]) is str and keys[0] == keys[1]:
        built._metadata = values[0]
    return built


_BUILDERS: dict[Tag, Callable[..., Any]] = {
    Tag.TUPLE: lambda *items: items,
    Tag.SET: lambda *items: set(items),
    Tag.FROZENSET: lambda *items: frozenset(items),
    Tag.DICT: _dict,
    Tag.ORDERED_DICT: _ordered_dict,
    Tag.COUNTER: lambda *pairs: collections.Counter(_dict(*pairs)),
    Tag.DEFAULT_DICT: lambda factory, *pairs: collections.defaultdict(_FACTORIES[factory], _dict(*pairs)),
    Tag.DEQUE: lambda items, limit: collections.deque(list.copy(items), limit),
    # Through memoryview(), since bytes(10**10) would allocate that much.
    Tag.BYTES: lambda data: data if type(data) is bytes else bytes(memoryview(data)),
    Tag.BYTEARRAY: lambda data: bytearray(memoryview(data)),
    Tag.INT: lambda data: int.from_bytes(memoryview(data), "big", signed=True),
    Tag.COMPLEX: complex,
    Tag.DECIMAL: scalars.build_decimal,
    Tag.UUID: scalars.build_uuid,
    Tag.PATH: scalars.build_path,
    Tag.RANGE: range,
    Tag.DATETIME: scalars.build_datetime,
    Tag.DATE: datetime.date,
    Tag.TIME: scalars.build_time,
    Tag.TIMEDELTA: datetime.timedelta,
    Tag.ARRAY: arrays.build_array,
    Tag.ARRAY_SCALAR: lambda *fields: arrays.build_array(*fields)[()],
    Tag.OBJECT_ARRAY: arrays.build_object_array,
    Tag.TENSOR: arrays.build_tensor,
    Tag.CUDA_TENSOR: cuda.build_tensor,
    Tag.ARROW: lambda *fields: _arrow().build(*fields),
    Tag.PANDAS: lambda *fields: _frames().build(*fields),
    Tag.DATACLASS: records.build_dataclass,
    Tag.ENUM: records.build_enum,
    Tag.NAMED_TUPLE: records.build_named_tuple,
    Tag.MODEL: records.build_model,
    Tag.CONSTRUCTED: constructed.build,
    Tag.HANDLE: hooks.load_handle,
}


class Reader:
    """The hooks for unpacking one document."""

    def __init__(self, parts: Incoming) -> None:
        self._parts = parts
        self._unused_tags = 0
        self._shared: dict[int, Any] = {}

    def read_tag(self, code: int, data: bytes) -> Tag:
        if data or code not in _OWN_CODES:
            if data or code not in _LIBRARIES:
                refuse_tag(code, data)
            libraries.require(_LIBRARIES[_TAGS[code]])
        self._unused_tags += 1
        return _TAGS[code]

    def read_list(self, items: list[Any]) -> Any:
        if not items or type(items[0]) is not Tag:
            return items
        self._unused_tags -= 1
        tag, *fields = items
        if build := _BUILDERS.get(tag):
            return build(*fields)
        return self._parts.take(*fields) if tag is Tag.PART else self._share(*fields)

    def _share(self, number: int, tensor: Any = None) -> Any:
        if arrays.is_tensor(type(tensor)):  # Sharing containers would let a short document be a vast tree.
            self._shared[number] = tensor
        return self._shared[number]

    def finish(self, value: Any) -> Any:
        if self._unused_tags:
            raise ValueError("a tag is not the first item of an array")
        return value


def refuse_tag(code: int, data: bytes) -> NoReturn:
    raise SerializationError(
        f"Cannot decode the value as msgpack: extension {code} is unknown to this aiokt."
    )


def untag_collection(items: list[Any]) -> list[Any]:
    return items[1:] if items and any(items[0] == _MARKS[name] for name in _COLLECTIONS.values()) else items
