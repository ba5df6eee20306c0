"""Objects of the data store, their holds, and their copies in pods. An object goes with its last hold."""

import hashlib
from collections.abc import Sequence
from typing import Literal, NamedTuple

from aiokt.wire.errors import DataLost, LimitExceeded
from aiokt_gateway.store.database import Transaction

# One that is "in pods" has no room set aside in the store. It is "fetched" from there, or "arriving" from a
# client. Once "written" it is whole, and once "flushed" it survives a power cut.
ObjectState = Literal["in pods", "fetched", "arriving", "written", "flushed"]
FOR_EVER = 1e18
RESUMABLE = "put"  # the kind of hold that keeps an unfinished put, until its room is needed
ROW_BYTES = 4096  # what an object counts for beside its listing and its chunks

_OBJECT = "namespace = ? AND id = ?"


class Hold(NamedTuple):
    """After `until` it ends, or for some kinds the collector asks whether its holder still exists."""

    kind: str
    name: str
    until: float


class Quota(NamedTuple):
    """The usage in the table counts each object in full, though a chunk is stored only once."""

    limit: float
    shared: int = 0  # what it counts more than once
    stored: int = 0  # of the object that is to be added


NO_QUOTA = Quota(FOR_EVER)


class ObjectRow(NamedTuple):
    state: ObjectState
    size: int
    checked: float | None
    expires: float | None  # if only a time to live holds it


class PodCopy(NamedTuple):
    service: str
    replica: str
    url: str
    seen: float


class DueHold(NamedTuple):
    namespace: str
    id: str
    kind: str
    name: str


def _holder(name: str) -> str:
    """A name can be too long for an index."""
    return hashlib.sha256(name.encode(errors="replace")).hexdigest()[:32]


def gone(namespace: str, id: str) -> DataLost:
    return DataLost(
        f"the namespace {namespace} has no data {id[:8]}: it was deleted, its ttl has passed, "
        "or the client that made it has closed. Make it again; "
        "with kt.ref(value, ttl=...) it outlives its client"
    )


async def find(db: Transaction, namespace: str, id: str, now: float) -> ObjectRow | None:
    rows = await db.fetch(f"SELECT state, size, checked FROM data_objects WHERE {_OBJECT}", namespace, id)
    holds = f"SELECT until FROM data_holds WHERE {_OBJECT} AND kind"
    if not rows or await db.fetch(f"{holds} <> 'ttl' LIMIT 1", namespace, id):
        return ObjectRow(rows[0][0], rows[0][1], rows[0][2], None) if rows else None
    ttl = await db.fetch(f"{holds} = 'ttl' AND until > ?", namespace, id, now)
    return ObjectRow(rows[0][0], rows[0][1], rows[0][2], ttl[0][0]) if ttl else None


async def listing(db: Transaction, namespace: str, id: str) -> bytes | None:
    rows = await db.fetch(f"SELECT listing FROM data_objects WHERE {_OBJECT}", namespace, id)
    return bytes(rows[0][0]) if rows else None


async def add(
    db: Transaction,
    namespace: str,
    id: str,
    packed: bytes,
    size: int,
    state: ObjectState,
    holds: Sequence[Hold],
    quota: Quota,
) -> Exception | None:
    """Gives its refusal. Repeating it changes nothing."""
    if (known := await listing(db, namespace, id)) is None:
        counted = ROW_BYTES + len(packed) + (0 if state == "in pods" else size)
        if refusal := await _count(db, namespace, counted, quota):
            return refusal
        await db.fetch(
            "INSERT INTO data_objects VALUES (?, ?, ?, ?, ?, NULL, ?)",
            *(namespace, id, state, size, counted, packed),
        )
    elif known != packed:
        return ValueError("another object has that id")
    await hold(db, namespace, [id], holds)
    return None


async def make_room(db: Transaction, namespace: str, id: str, quota: Quota) -> Exception | None:
    """For an object that only pods have had."""
    in_pods = f"{_OBJECT} AND state = 'in pods'"
    for (size,) in await db.fetch(f"SELECT size FROM data_objects WHERE {in_pods}", namespace, id):
        if refusal := await _count(db, namespace, size, quota):
            return refusal
        change = "SET state = 'fetched', counted = counted + size"
        await db.fetch(f"UPDATE data_objects {change} WHERE {in_pods}", namespace, id)
    return None


async def usage(db: Transaction, namespace: str) -> int:
    rows = await db.fetch("SELECT bytes FROM data_usage WHERE namespace = ?", namespace)
    return int(rows[0][0]) if rows else 0


async def _count(db: Transaction, namespace: str, change: int, quota: Quota = NO_QUOTA) -> Exception | None:
    used = await usage(db, namespace)
    held, more = used - quota.shared, change - quota.stored
    if held + more > quota.limit and change > 0:
        return LimitExceeded(
            f"the namespace {namespace} holds {held / 2**20:,.0f} MiB of data, and {more / 2**20:,.0f} MiB "
            f"more would pass its quota of {quota.limit / 2**20:,.0f} MiB. Delete keys, refs or jobs that "
            "are no longer needed, or raise it with `kt install --data-quota` (locally, AIOKT_DATA_QUOTA)"
        )
    await db.fetch(
        "INSERT INTO data_usage VALUES (?, ?) ON CONFLICT (namespace) DO UPDATE SET bytes = excluded.bytes",
        *(namespace, used + change),
    )
    return None


async def mark_whole(
    db: Transaction, namespace: str, id: str, state: ObjectState, checked: float | None
) -> None:
    await db.fetch(
        f"UPDATE data_objects SET state = ?, checked = coalesce(?, checked) "
        f"WHERE {_OBJECT} AND state <> 'flushed'",
        *(state, checked, namespace, id),
    )


async def hold(db: Transaction, namespace: str, ids: Sequence[str], holds: Sequence[Hold]) -> None:
    """Passes over objects that are gone."""
    await db.fetch_each(
        f"INSERT INTO data_holds SELECT namespace, id, ?, ?, ?, ? FROM data_objects WHERE {_OBJECT} "
        "ON CONFLICT (namespace, id, kind, holder) DO UPDATE SET until = excluded.until",
        [(kind, _holder(name), name, until, namespace, id) for id in ids for kind, name, until in holds],
    )


async def renew(db: Transaction, namespace: str, hold: Hold, unless_after: float) -> None:
    await db.fetch(
        "UPDATE data_holds SET until = ? WHERE namespace = ? AND kind = ? AND holder = ? AND until < ?",
        *(hold.until, namespace, hold.kind, _holder(hold.name), unless_after),
    )


async def held_by(db: Transaction, namespace: str, kind: str, name: str, limit: int) -> list[DueHold]:
    query = "SELECT id FROM data_holds WHERE namespace = ? AND kind = ? AND holder = ? LIMIT ?"
    rows = await db.fetch(query, namespace, kind, _holder(name), limit)
    return [DueHold(namespace, id, kind, name) for (id,) in rows]


async def resumable(db: Transaction, namespace: str) -> list[DueHold]:
    rows = await db.fetch(
        "SELECT id, name FROM data_holds WHERE namespace = ? AND kind = ?", namespace, RESUMABLE
    )
    return [DueHold(namespace, id, RESUMABLE, name) for id, name in rows]


async def own_holds(db: Transaction, namespace: str, id: str) -> list[DueHold]:
    """Those that a ref was made with."""
    query = f"SELECT kind, name FROM data_holds WHERE {_OBJECT} AND kind IN ('client', 'ttl')"
    return [DueHold(namespace, id, kind, name) for kind, name in await db.fetch(query, namespace, id)]


async def due(db: Transaction, before: float, limit: int) -> list[DueHold]:
    query = "SELECT namespace, id, kind, name FROM data_holds WHERE until < ? ORDER BY until LIMIT ?"
    return [DueHold(*row) for row in await db.fetch(query, before, limit)]


async def let_go(
    db: Transaction, holds: Sequence[DueHold], unless_after: float = 2 * FOR_EVER
) -> dict[tuple[str, str], set[str]]:
    """Gives the objects that went, each with the services whose pods had it."""
    await db.fetch_each(
        f"DELETE FROM data_holds WHERE {_OBJECT} AND kind = ? AND holder = ? AND until < ?",
        [(namespace, id, kind, _holder(name), unless_after) for namespace, id, kind, name in holds],
    )
    unheld = await db.fetch_each(
        f"SELECT namespace, id, counted FROM data_objects WHERE {_OBJECT} "
        f"AND NOT EXISTS (SELECT 1 FROM data_holds WHERE {_OBJECT})",
        [key * 2 for key in {(each.namespace, each.id) for each in holds}],
    )
    went: dict[tuple[str, str], set[str]] = {(namespace, id): set() for namespace, id, _ in unheld}
    query = f"SELECT namespace, id, service FROM data_copies WHERE {_OBJECT}"
    for namespace, id, service in await db.fetch_each(query, list(went)):
        went[namespace, id].add(service)
    await db.fetch_each(f"DELETE FROM data_objects WHERE {_OBJECT}", list(went))
    for namespace in {namespace for namespace, _ in went}:
        await _count(db, namespace, -sum(row[2] for row in unheld if row[0] == namespace))
    return went


async def stored_ids(db: Transaction, namespace: str) -> list[str]:
    query = "SELECT id FROM data_objects WHERE namespace = ? AND state <> 'in pods'"
    return [id for (id,) in await db.fetch(query, namespace)]


async def copies(db: Transaction, namespace: str, id: str) -> list[PodCopy]:
    """In the order in which the pods came."""
    query = f"SELECT service, replica, url, seen FROM data_copies WHERE {_OBJECT} ORDER BY turn"
    return [PodCopy(*row) for row in await db.fetch(query, namespace, id)]


async def add_copy(db: Transaction, namespace: str, id: str, copy: PodCopy) -> None:
    """A pod keeps its turn for as long as it keeps its grant."""
    await db.fetch(
        f"DELETE FROM data_copies WHERE {_OBJECT} AND replica = ? AND url <> ?",
        *(namespace, id, copy.replica, copy.url),
    )
    ((last,),) = await db.fetch(f"SELECT max(turn) FROM data_copies WHERE {_OBJECT}", namespace, id)
    await db.fetch(
        f"INSERT INTO data_copies SELECT namespace, id, ?, ?, ?, ?, ? FROM data_objects WHERE {_OBJECT} "
        "ON CONFLICT (namespace, id, replica) DO UPDATE SET seen = excluded.seen",
        *(*copy, (last or 0) + 1, namespace, id),
    )


async def confirm_copies(
    db: Transaction, namespace: str, replica: str, kept: Sequence[str], left: Sequence[str], now: float
) -> list[str]:
    """Gives those of the `kept` that no longer exist."""
    of_pod = f"{_OBJECT} AND replica = ?"
    await db.fetch_each(f"DELETE FROM data_copies WHERE {of_pod}", [(namespace, id, replica) for id in left])
    await db.fetch_each(
        f"UPDATE data_copies SET seen = ? WHERE {of_pod}", [(now, namespace, id, replica) for id in kept]
    )
    rows = await db.fetch_each(
        f"SELECT id FROM data_objects WHERE {_OBJECT}", [(namespace, id) for id in kept]
    )
    return list(set(kept) - {id for (id,) in rows})


async def forget_copies(db: Transaction, before: float) -> None:
    await db.fetch("DELETE FROM data_copies WHERE seen < ?", before)
