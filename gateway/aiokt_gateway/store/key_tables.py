"""Keys, as rows that each name an object and hold it. No path is in two rows, though rows may nest."""

from collections.abc import Sequence
from typing import NamedTuple

from aiokt.wire.schema.keys import MAX_KEY_BYTES, KeyKind, KeyPart, folders_above, key_bytes
from aiokt_gateway.store import data_tables
from aiokt_gateway.store.data_tables import FOR_EVER, NO_QUOTA, DueHold, Hold
from aiokt_gateway.store.database import Row, Transaction

_PARTS = (
    "SELECT k.key, k.id, k.kind, o.state FROM data_keys k JOIN data_objects o "
    "ON o.namespace = k.namespace AND o.id = k.id WHERE k.namespace = ?"
)


class Remainder(NamedTuple):
    """A new object, for the items of a part that stay."""

    part: KeyPart
    packed: bytes
    size: int


class KeyChange(NamedTuple):
    removed: Sequence[KeyPart]
    remainders: Sequence[Remainder]
    added: KeyPart | None = None


def _part(row: Row) -> KeyPart:
    key, id, kind, state = row
    name = bytes(key).decode(errors="surrogateescape")
    return KeyPart(name, id, kind, "local" if state in ("in pods", "fetched") else "store")


async def parts_around(db: Transaction, namespace: str, prefix: str) -> list[KeyPart]:
    """Those that may have a path which begins with `prefix`, or is a folder of it. One statement sees all."""
    above = [key_bytes(each) for each in folders_above(prefix[: MAX_KEY_BYTES + 1])]
    query = f"{_PARTS} AND k.key >= ? AND k.key < ?"
    values = [namespace, key_bytes(prefix), _after(key_bytes(prefix))]
    if above:
        query += f" UNION ALL {_PARTS} AND k.key IN ({', '.join('?' * len(above))})"
        values += [namespace, *above]
    return sorted(map(_part, await db.fetch(query, *values)), key=lambda part: (part.key, part.id))


def _after(prefix: bytes) -> bytes:
    """The first that follows all keys with this prefix."""
    stem = prefix.rstrip(b"\xff")
    return stem[:-1] + bytes([stem[-1] + 1]) if stem else b"\xff" * (MAX_KEY_BYTES + len(prefix) + 1)


async def hold_parts(db: Transaction, namespace: str, prefix: str, hold: Hold) -> list[KeyPart]:
    parts = await parts_around(db, namespace, prefix)
    await data_tables.hold(db, namespace, [part.id for part in parts], [hold])
    return parts


async def id_with_listing(
    db: Transaction, namespace: str, key: str, kind: KeyKind, packed: bytes
) -> str | None:
    """A file has the same listing as a folder that holds only it."""
    query = f"{_PARTS} AND k.key = ? AND k.kind = ? AND o.state = 'flushed' AND o.listing = ?"
    return next((row[1] for row in await db.fetch(query, namespace, key_bytes(key), kind, packed)), None)


async def exist(db: Transaction, namespace: str) -> bool:
    return bool(await db.fetch("SELECT 1 FROM data_keys WHERE namespace = ? LIMIT 1", namespace))


async def change(
    db: Transaction, namespace: str, prefix: str, seen: list[KeyPart], planned: KeyChange, asked_after: float
) -> dict[tuple[str, str], set[str]] | Exception | None:
    """Gives the objects that went, or None if the parts are no longer as they were `seen`.

    A part that stays in a pod is looked at again at `asked_after`.
    """
    if await parts_around(db, namespace, prefix) != seen:
        return None
    removed, remainders, added = planned
    if added and await data_tables.find(db, namespace, added.id, 0.0) is None:
        return data_tables.gone(namespace, added.id)
    if added and await db.fetch(
        "SELECT 1 FROM data_keys WHERE namespace = ? AND id = ?", namespace, added.id
    ):
        return ValueError("that data has another key already")
    for part, packed, size in remainders:
        await data_tables.add(db, namespace, part.id, packed, size, "flushed", [], NO_QUOTA)
    for part in [each.part for each in remainders] + ([added] if added else []):
        await db.fetch(
            "INSERT INTO data_keys VALUES (?, ?, ?, ?)", namespace, key_bytes(part.key), part.id, part.kind
        )
        hold = Hold("key", part.id, asked_after if part.locale == "local" else FOR_EVER)
        await data_tables.hold(db, namespace, [part.id], [hold])
    await db.fetch_each(
        "DELETE FROM data_keys WHERE namespace = ? AND key = ? AND id = ?",
        [(namespace, key_bytes(part.key), part.id) for part in removed],
    )
    return await data_tables.let_go(db, [DueHold(namespace, part.id, "key", part.id) for part in removed])
