"""Broadcast windows, as a row for each member. One is open while any row of its name has no `ids`."""

import json
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from aiokt.wire.schema.keys import key_bytes
from aiokt_gateway.store import data_tables
from aiokt_gateway.store.data_tables import Hold
from aiokt_gateway.store.database import Transaction

_SILENT_FOR = 60.0  # a member that waits asks every few seconds
_FORGOTTEN_AFTER = 3600.0
_OPEN = "namespace = ? AND name = ? AND ids IS NULL"


@dataclass(frozen=True)
class Quorum:
    """Any one of these closes a window."""

    timeout: float | None = None  # from when its first member came
    world_size: int | None = None
    ips: tuple[str, ...] = ()


class WindowMember(NamedTuple):
    owner: str
    address: str
    keys: list[str]  # that it is to read


async def join(
    db: Transaction,
    namespace: str,
    name: str,
    member: WindowMember,
    quorum: Quorum,
    now: float,
    held_until: float,
) -> tuple[int, float]:
    """Gives how many are waiting, and since when. Each gets the values that its keys have as it closes."""
    await db.fetch("DELETE FROM data_windows WHERE seen < ?", now - _FORGOTTEN_AFTER)
    await db.fetch(
        "INSERT INTO data_windows VALUES (?, ?, ?, ?, ?, ?, ?, NULL) "
        "ON CONFLICT (namespace, owner) DO UPDATE SET seen = excluded.seen",
        *(namespace, member.owner, name, member.address, json.dumps(member.keys), now, now),
    )
    if await outcome(db, namespace, member.owner) is not None:
        return 0, now
    await db.fetch(f"DELETE FROM data_windows WHERE {_OPEN} AND seen < ?", namespace, name, now - _SILENT_FOR)
    rows = await db.fetch(
        f"SELECT owner, address, keys, came FROM data_windows WHERE {_OPEN}", namespace, name
    )
    opened = min(row[3] for row in rows)
    if (
        (quorum.timeout is not None and now - opened >= quorum.timeout)
        or (quorum.world_size is not None and len(rows) >= quorum.world_size)
        or (quorum.ips and Counter(quorum.ips) <= Counter(row[1] for row in rows))
    ):
        for owner, _, keys, _ in rows:
            await _admit(db, namespace, Hold("client", owner, held_until), json.loads(keys))
    return len(rows), opened


async def _admit(db: Transaction, namespace: str, hold: Hold, keys: list[str]) -> None:
    query = "SELECT id FROM data_keys WHERE namespace = ? AND key = ? AND kind = 'value'"
    ids = [next((id for (id,) in await db.fetch(query, namespace, key_bytes(key))), "") for key in keys]
    await data_tables.hold(db, namespace, ids, [hold])
    change = "UPDATE data_windows SET ids = ? WHERE namespace = ? AND owner = ?"
    await db.fetch(change, json.dumps(ids), namespace, hold.name)


async def outcome(db: Transaction, namespace: str, owner: str) -> list[str] | None:
    """An id for each of its keys, which is empty if that has no value. None while the window is open."""
    rows = await db.fetch("SELECT ids FROM data_windows WHERE namespace = ? AND owner = ?", namespace, owner)
    return list(json.loads(rows[0][0])) if rows and rows[0][0] is not None else None


async def leave(db: Transaction, namespace: str, owner: str) -> None:
    await db.fetch("DELETE FROM data_windows WHERE namespace = ? AND owner = ?", namespace, owner)
