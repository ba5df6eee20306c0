"""The msgpack codec: the fast paths, and the use of the library."""

from typing import Any

import msgpack

from aiokt.wire.codecs import extensions, plain
from aiokt.wire.codecs.lowering import ATOMS
from aiokt.wire.codecs.parts import BIG_BYTES, Buffer, Incoming, Payload, undecodable

_TAG_PREFIX = b"\xc7\x00"  # How an extension with no data begins.
_UNCHECKED_BYTES = 2048

pack = plain.packing(default=extensions.write_big_int)  # for nothing but msgpack's own types


def encode(value: Any, root: str | None, inline: bool) -> Payload:
    if type(value) in ATOMS or (root is None and _is_flat_call(value)):
        return pack(value)
    writer = extensions.Writer(inline)
    return writer.parts.payload(pack(writer.run(value, root)))


def decode(payload: Payload) -> Any:
    try:
        if type(payload) is bytes and payload.find(_TAG_PREFIX) < 0:
            return unpack(payload)
        parts = Incoming(payload)
        reader = extensions.Reader(parts)
        return reader.finish(unpack(parts.document, reader.read_tag, reader.read_list))
    except Exception as error:
        raise undecodable("msgpack", error) from None


def decode_plain(document: bytes) -> Any:
    """Decode without building any object: tuples and sets become lists, and other tags are left in."""
    return unpack(document, msgpack.ExtType, extensions.untag_collection)


def unpack(document: Buffer, ext_hook: Any = extensions.refuse_tag, list_hook: Any = None) -> Any:
    if len(document) > _UNCHECKED_BYTES:
        # The library allocates each array at its claimed length. Skipping allocates nothing, and fails
        # unless the items are really there.
        checker = msgpack.Unpacker(max_buffer_size=len(document))
        checker.feed(document)
        checker.skip()
        del checker
    return msgpack.unpackb(
        document,
        ext_hook=ext_hook,
        list_hook=list_hook,
        strict_map_key=False,
        timestamp=3,
        unicode_errors="surrogatepass",
    )


def _is_flat_call(call: dict[str, Any]) -> bool:
    for value in call["args"]:
        if type(value) not in ATOMS and not (type(value) is bytes and len(value) < BIG_BYTES):
            return False
    kwargs = call["kwargs"]
    return not kwargs or ATOMS.issuperset(map(type, kwargs.values()))
