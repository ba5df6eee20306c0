import decimal
import struct

import msgpack
import numpy as np
import pyarrow as pa
import pytest

from aiokt.wire.codecs import decode, encode
from aiokt.wire.codecs.extensions import Tag
from aiokt.wire.errors import SerializationError

ROWS = 20_000


def echo(value, **options):
    return decode(encode(value, "msgpack", **options), "msgpack")


def columns(rows):
    numbers = pa.array(np.arange(rows))
    texts = pa.array(
        [None if n % 7 == 0 else f"a text that is too long to be inline {n}" for n in range(rows)]
    )
    views, offsets = texts.cast(pa.string_view()), pa.array(np.arange(rows + 1, dtype="i4"))
    return {
        "numbers": numbers,
        "texts": texts,
        "views": views,
        "nested_views": pa.ListArray.from_arrays(offsets, pa.StructArray.from_arrays([views], ["v"])),
        "flags": texts.is_null(),
        "nothing": pa.nulls(rows),
        "times": numbers.cast(pa.timestamp("ns", "Europe/Zurich")),
        "money": pa.repeat(decimal.Decimal("1.50"), rows),
        "codes": texts.is_null().cast(pa.string()).dictionary_encode(),
        "lists": pa.ListArray.from_arrays(offsets, texts),
        "list_views": pa.ListViewArray.from_arrays(offsets[:-1], np.ones(rows, "i4"), texts),
        "view_codes": pa.DictionaryArray.from_arrays(np.zeros(rows, "i1"), pa.array(["a"], pa.string_view())),
        "maps": pa.MapArray.from_arrays(offsets, numbers, texts),
        "union": pa.UnionArray.from_dense(pa.array(np.zeros(rows, "i1")), offsets[:-1], [texts]),
        "tensors": pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((rows, 2, 2))),
    }


@pytest.fixture(scope="module")
def table():
    return pa.table(columns(ROWS), metadata={"made": "here"})


@pytest.mark.parametrize("inline", [False, True])
def test_each_kind_arrives_as_itself(table, inline):
    (batch,) = table.to_batches()
    other_codes = pa.chunked_array([pa.array([text]).dictionary_encode() for text in "ab"])
    values = [table, batch, table[:0], batch[:0], table.select([]), batch.select([]), pa.table({})]
    values += [pa.concat_tables([table[:3], table[9:20]]), table.select([0, 0]), other_codes]
    values += [*table[5:9].columns, *batch[5:9].columns, batch[0][:0], pa.chunked_array([], pa.int8())]
    for value in values:
        back = echo(value, inline=inline)
        assert (type(back), len(back)) == (type(value), len(value))
        assert back.equals(value, **({"check_metadata": True} if hasattr(value, "schema") else {}))


def test_big_buffers_are_sent_from_their_own_memory(table):
    addresses = {np.asarray(part).ctypes.data for part in encode(table, "msgpack")[1:]}
    assert {table[name].chunk(0).buffers()[-1].address for name in ("numbers", "texts")} <= addresses


@pytest.mark.parametrize("start", [0, ROWS // 2])
def test_a_slice_does_not_carry_the_whole(table, start):
    for name in table.column_names:
        piece = table.select([name]).slice(start, 10)
        assert len(encode(piece, "msgpack", inline=True)) < 2000, name
        assert echo(piece).equals(piece)


class Marked(pa.ExtensionType):
    def __init__(self, name="test.marked"):
        super().__init__(pa.int64(), name)

    def __arrow_ext_serialize__(self):
        return b""

    @classmethod
    def __arrow_ext_deserialize__(cls, storage, data):
        return cls()


def test_an_extension_type_must_be_registered_by_the_receiver():
    value = pa.StructArray.from_arrays([Marked().wrap_array(pa.array([1]))], ["inner"])
    with pytest.raises(SerializationError, match=r"'test\.marked': the receiver has not registered it"):
        echo(value)
    pa.register_extension_type(Marked())
    try:
        assert echo(value).equals(value)
    finally:
        pa.unregister_extension_type("test.marked")


def stream_of(array, **options):
    sink, batch = pa.BufferOutputStream(), pa.record_batch([array], [""])
    with pa.ipc.new_stream(sink, batch.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write(batch)
    return sink.getvalue().to_pybytes()


def receive(stream):
    return decode(msgpack.packb([msgpack.ExtType(Tag.ARROW, b""), "array", [], [stream]]), "msgpack")


def test_a_pickled_type_is_refused_both_ways():
    pickled = Marked("arrow.py_extension_type").wrap_array(pa.array([1]))
    with pytest.raises(SerializationError, match=r"Cannot send .*PyExtensionType"):
        encode(pickled, "msgpack")
    with pytest.raises(SerializationError, match="PyExtensionType is a pickle"):
        receive(stream_of(pickled))


def test_unsound_streams_are_refused():
    texts = pa.array(["ab", "cd", "ef"])
    sound = stream_of(texts)
    assert receive(sound).equals(texts)
    beyond = pa.DictionaryArray.from_arrays(pa.array([9]), texts, safe=False)
    for stream, message in [
        (sound.replace(struct.pack("<4i", 0, 2, 4, 6), struct.pack("<4i", 0, 2**30, 4, 6)), "[Oo]ffset"),
        (sound.replace(b"abcd", b"\xff\xffcd"), "UTF8"),
        (stream_of(beyond), "out of bounds"),
        (sound[:-20], "Cannot decode"),
        (stream_of(texts, compression="zstd"), "compressed"),
        (stream_of(texts.dictionary_encode(), compression="lz4"), "compressed"),
        (stream_of(texts, metadata_version=pa.ipc.MetadataVersion.V4), "version 5"),
    ]:
        with pytest.raises(SerializationError, match=message):
            receive(stream)
