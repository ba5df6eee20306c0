"""What one gateway is to do about the shards. Every gateway works it out from the same table. No I/O."""

from collections.abc import Collection
from dataclasses import dataclass

from aiokt_gateway.store.leases import LEASE, LeaseTable


@dataclass(frozen=True)
class Moves:
    expel: list[str]
    take: list[int]
    give: dict[int, str]  # by shard: to whom


def targets(table: LeaseTable) -> dict[int, str]:
    """The shards that are to get another owner: as few as leave the gateways that stay with equal shares."""
    staying = [member.id for member in table.members.values() if not member.leaving]
    if not staying:
        return {}
    held = {each: [n for n, row in enumerate(table.shards) if row.owner == each] for each in staying}
    share, spare = divmod(len(table.shards), len(staying))
    kept, room = set[int](), list[str]()
    for place, each in enumerate(sorted(staying, key=lambda each: (-len(held[each]), each))):
        quota = share + (place < spare)
        kept.update(held[each][:quota])
        room += [each] * (quota - len(held[each]))
    # Those with no owner come first, so that they wait for no other.
    loose = sorted(set(range(len(table.shards))) - kept, key=lambda n: (table.shards[n].owner is not None, n))
    return dict(zip(loose, sorted(room), strict=True))


def moves(
    table: LeaseTable, me: str, *, reachable: Collection[str], ended: Collection[str], in_contact_for: float
) -> Moves:
    """After an outage of the database every lease has run out, so each gateway first gets time to renew."""
    expel = [
        member.id
        for member in table.members.values()
        if member.id != me
        if min(member.silence, in_contact_for) > LEASE
        # One that has handed all over shuts its port, and may still be finishing requests.
        or (member.id in ended and not (member.leaving and not table.count_of(member.id)))
    ]
    if expel:
        return Moves(expel, [], {})
    wanted = targets(table).items()
    return Moves(
        [],
        [n for n, to in wanted if to == me and table.shards[n].owner is None],
        {n: to for n, to in wanted if to in reachable and table.shards[n].owner == me},
    )
