import random

import msgpack
import pytest

import aiokt as kt
from aiokt.wire.storage.listing import CHUNK_BYTES, ListedItem, Listing

A, B = b"a" * 32, b"b" * 32
SOUND = Listing(
    [
        ListedItem("größe/\udcff.bin", CHUNK_BYTES + 1, A + B, "executable", modified=5),
        ListedItem("empty"),
        ListedItem("folder", kind="folder"),
        ListedItem("link", kind="link", target="empty"),
    ]
)


def test_the_stored_form_stays_as_it_is():
    packed = b"\x01\xa7msgpack\xa10\x05\xc4\x20" + A + b"\xa4file\xa0\x00"
    assert Listing([ListedItem("0", 5, A)], "msgpack").pack() == packed
    assert Listing.parse(SOUND.pack()) == SOUND
    assert SOUND.sizes == {A.hex(): CHUNK_BYTES, B.hex(): 1}


@pytest.mark.parametrize(
    ("items", "why"),
    [
        ([ListedItem("../up")], "leaves its directory"),
        ([ListedItem("/root")], "is absolute"),
        ([ListedItem("a", kind="link", target="/"), ListedItem("a/etc")], "both a file and a directory"),
        ([ListedItem("a", 1)], "wrong number of chunks"),
        ([ListedItem("a", 1, A), ListedItem("b", 2, A)], "two sizes"),
        ([ListedItem("a", kind="device")], "must be path, size"),
    ],
)
def test_what_is_unsafe_is_refused(items, why):
    with pytest.raises(ValueError, match=why):
        Listing.parse(Listing(items).pack())


def test_a_later_format_and_too_many_files_are_named():
    with pytest.raises(ValueError, match="upgrade"):
        Listing.parse(msgpack.packb(2) + msgpack.packb(None))
    with pytest.raises(kt.LimitExceeded, match="200,000 files"):
        Listing([ListedItem("a")] * 200_001).pack()


def test_any_damage_is_a_value_error_or_another_listing():
    chance, packed, refused = random.Random(0), SOUND.pack(), 0
    for _ in range(2000):
        damaged = bytearray(packed[: chance.choice([None, chance.randrange(1, len(packed))])])
        damaged[chance.randrange(len(damaged))] = chance.randrange(256)
        try:
            Listing.parse(bytes(damaged))
        except ValueError:
            refused += 1
    assert refused > 1000
