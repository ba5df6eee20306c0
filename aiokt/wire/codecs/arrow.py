"""Arrow's tables and arrays, as the pieces of an IPC stream. Imported only when one is met."""

import io
import struct
from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa

from aiokt.wire.codecs.lowering import Refusal
from aiokt.wire.codecs.parts import BIG_BYTES, Buffer
from aiokt.wire.errors import SerializationError

_PICKLED_TYPE = "arrow.py_extension_type"  # pyarrow before 21 may unpickle it while it reads a schema.
_VIEWS = {"string_view": pa.large_string(), "binary_view": pa.large_binary()}
_POINTING = (*_VIEWS, "list_view", "large_list_view", "dense_union")


class _Pieces(io.RawIOBase):
    """A file that keeps the big buffers that are written to it, and copies only the rest."""

    def __init__(self) -> None:
        self.pieces: list[Any] = []

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        if len(data) >= BIG_BYTES:
            self.pieces.append(data)
        elif self.pieces and type(self.pieces[-1]) is bytearray:
            self.pieces[-1].extend(memoryview(data))
        else:
            self.pieces.append(bytearray(memoryview(data)))
        return len(data)


def split(value: Any) -> tuple[str, list[str], list[memoryview]] | None:
    """Give the value's kind, the names of its extension types and the pieces of its stream."""
    if type(value) is pa.Table:
        kind, rows = "table", value
    elif type(value) is pa.RecordBatch:
        kind, rows = "batch", value
    elif type(value) is pa.ChunkedArray:
        kind, rows = "chunked", pa.table([value], [""])
    elif isinstance(value, pa.Array):
        kind, rows = "array", pa.record_batch([value], [""])
    else:
        return None
    extensions = sorted(_extension_names(rows.schema))
    if _PICKLED_TYPE in extensions:
        raise Refusal("it has a PyExtensionType, which is a pickle", "Use pyarrow.ExtensionType.")
    if not getattr(rows, "is_cpu", True):
        raise Refusal("its memory is on a GPU", "Copy it to the CPU.")
    file = _Pieces()
    options = pa.ipc.IpcWriteOptions(allow_64bit=True)  # Given none, pyarrow asks the environment.
    with pa.ipc.new_stream(file, rows.schema, options=options) as stream:
        stream.write(_trimmed(rows))
    return kind, extensions, [memoryview(piece).cast("B") for piece in file.pieces]


def _trimmed(rows: Any) -> Any:
    """Arrow writes only what a slice holds, except for the types whose items may point anywhere."""
    for number, field in enumerate(rows.schema):
        if any(str(kind).startswith(_POINTING) for kind in _types_within(field.type)):
            rows = rows.set_column(number, field, _trimmed_column(rows.column(number)))
    return rows


def _trimmed_column(column: Any) -> Any:
    if type(column) is pa.ChunkedArray:
        return pa.chunked_array(map(_trimmed_column, column.chunks), column.type)
    # Joining trims lists and list views. The writer trims a union, but only if it has an offset.
    joined = pa.concat_arrays([column[:1], column])
    if (plain := _without_views(column.type)) != column.type:
        used = joined.cast(plain)
        if 2 * used.get_total_buffer_size() < joined.get_total_buffer_size():
            joined = used.cast(column.type)
    return joined[1:]


def _without_views(kind: Any) -> Any:
    fields = [
        field.with_type(_without_views(field.type)) for field in map(kind.field, range(kind.num_fields))
    ]
    if pa.types.is_struct(kind):
        return pa.struct(fields)
    if pa.types.is_large_list(kind):
        return pa.large_list(*fields)
    if pa.types.is_list(kind) or pa.types.is_fixed_size_list(kind):
        return pa.list_(*fields, getattr(kind, "list_size", -1))
    return _VIEWS.get(str(kind), kind)


def _types_within(kind: Any) -> Iterator[Any]:
    yield kind
    if isinstance(kind, pa.BaseExtensionType):
        yield from _types_within(kind.storage_type)
    elif pa.types.is_dictionary(kind):
        yield from _types_within(kind.value_type)
    else:
        for number in range(kind.num_fields):
            yield from _types_within(kind.field(number).type)


def _extension_names(schema: Any) -> set[str]:
    kinds = (kind for outer in schema.types for kind in _types_within(outer))
    return {kind.extension_name for kind in kinds if isinstance(kind, pa.BaseExtensionType)}


def _only(items: list[Any]) -> Any:
    (item,) = items
    return item


_KINDS: dict[str, Callable[[Any, list[Any]], Any]] = {
    "table": lambda schema, batches: pa.Table.from_batches(batches, schema),
    "batch": lambda schema, batches: _only(batches),
    "chunked": lambda schema, batches: _only(pa.Table.from_batches(batches, schema).columns),
    "array": lambda schema, batches: _only(_only(batches).columns),
}


def build(kind: str, extensions: list[str], pieces: list[Buffer]) -> Any:
    stream = _join(list.copy(pieces))
    for message in pa.ipc.MessageReader.open_stream(stream):
        _check_message(message)
    reader = pa.ipc.open_stream(stream)
    if unknown := set(list.copy(extensions)) - _extension_names(reader.schema):
        raise SerializationError(
            f"Cannot decode the Arrow type {min(unknown)!r:.100}: the receiver has not registered it. "
            "Call pyarrow.register_extension_type on both sides."
        )
    batches = list(reader)
    for batch in batches:
        batch.validate(full=True)  # Arrow follows offsets and indices without looking.
    return _KINDS[kind](reader.schema, batches)


def _join(pieces: list[Buffer]) -> Any:
    """Into memory that is aligned, and that the sender cannot change once it has been checked."""
    views = [memoryview(piece) for piece in pieces]
    joined = pa.allocate_buffer(sum(view.nbytes for view in views))
    file = pa.FixedSizeBufferWriter(joined)
    for view in views:
        file.write(view)
    return joined


def _check_message(message: Any) -> None:
    metadata = message.metadata.to_pybytes()
    if message.metadata_version != pa.ipc.MetadataVersion.V5:
        raise ValueError("an Arrow stream must have version 5 of the format")
    if message.type == "schema":
        if _PICKLED_TYPE.encode() in metadata:
            raise ValueError("a PyExtensionType is a pickle")
    # A few compressed bytes can ask for any amount of memory. The numbers are those of Arrow's Message.fbs:
    # Message.header, DictionaryBatch.data, RecordBatch.compression.
    elif _has_table(metadata, (2, 1, 3) if message.type == "dictionary" else (2, 3)):
        raise ValueError("an Arrow stream must not be compressed")


def _has_table(flatbuffer: bytes, fields: tuple[int, ...]) -> bool:
    """Follow `fields` from the root of a flatbuffer, for what pyarrow does not tell of a message."""

    def read(layout: str, position: int) -> int:
        return int(struct.unpack_from(layout, flatbuffer, position)[0])

    table = read("<I", 0)
    for field in fields:
        vtable, slot = table - read("<i", table), 4 + 2 * field
        if slot >= read("<H", vtable) or not (offset := read("<H", vtable + slot)):
            return False
        table += offset + read("<I", table + offset)
    return True
