"""Every gateway plans alone, and together they come to equal shares."""

import random
from collections import Counter
from dataclasses import replace

import pytest

from aiokt.wire.schema.shards import SHARDS, service_named, shard_of
from aiokt_gateway.ownership.plan import Moves, moves, targets
from aiokt_gateway.store.leases import LEASE, LeaseTable, Member, ShardRow


def table_of(owners, **members):
    """Each member is given by what is unusual about it."""
    rows = [ShardRow(owners[number % len(owners)], 1) for number in range(SHARDS)]
    return LeaseTable({name: Member(name, name, "", "", **odd) for name, odd in members.items()}, rows)


def plan_of(table, me, **known):
    return moves(table, me, **{"reachable": table.members, "ended": (), "in_contact_for": 60} | known)


def settle(table, chance):
    """Gateways make one of their moves at a time, in any order. Gives how many were made."""
    made = 0
    while options := [
        move
        for me in table.members
        for plan in [plan_of(table, me)]
        for move in (*plan.give.items(), *((number, me) for number in plan.take))
    ]:
        number, to = chance.choice(options)
        table.shards[number] = ShardRow(to, table.shards[number].epoch + 1)
        made += 1
        assert made <= SHARDS
    return made


@pytest.mark.parametrize("seed", range(40))
def test_any_table_comes_to_equal_shares_with_no_needless_move(seed):
    chance = random.Random(seed)
    members = {f"g{n}": {"leaving": n > 0 and chance.random() < 0.3} for n in range(chance.randint(1, 9))}
    table = table_of(chance.choices([*members, None], k=SHARDS), **members)
    least = len(targets(table))
    assert settle(table, chance) == least
    shares = Counter(row.owner for row in table.shards)
    assert shares.keys() == {name for name, odd in members.items() if not odd["leaving"]}
    assert max(shares.values()) - min(shares.values()) <= 1


def test_a_newcomer_gets_its_share_and_nothing_else_moves():
    table = table_of("abc", a={}, b={}, c={}, d={})
    assert list(targets(table).values()) == ["d"] * 8


def test_nothing_is_given_to_a_gateway_that_does_not_answer_or_when_all_leave():
    assert plan_of(table_of("a", a={"leaving": True}, b={}), "a", reachable=()) == Moves([], [], {})
    assert plan_of(table_of("ab", a={"leaving": True}, b={"leaving": True}), "a") == Moves([], [], {})


def test_a_lease_runs_out_only_for_one_who_has_watched_it_for_as_long():
    table = table_of("ab", a={"silence": 60}, b={"silence": 60})
    assert plan_of(table, "a", in_contact_for=LEASE - 1).expel == []
    assert plan_of(table, "a", in_contact_for=LEASE + 1).expel == ["b"]
    table.members["b"] = replace(table.members["b"], silence=LEASE - 1)
    assert plan_of(table, "a").expel == []


def test_a_gateway_that_has_ended_is_expelled_at_once_unless_it_had_handed_over():
    assert plan_of(table_of("ab", a={}, b={}), "a", ended={"b"}, in_contact_for=0).expel == ["b"]
    assert plan_of(table_of("ab", a={}, b={"leaving": True}), "a", ended={"b"}).expel == ["b"]
    assert plan_of(table_of("a", a={}, b={"leaving": True}), "a", ended={"b"}).expel == []


def test_the_hash_never_changes():
    """Clients of every release, and the epochs in records and pods, rest on it."""
    assert [shard_of("default", name) for name in ("a", "model", "embed-text")] == [18, 22, 7]
    assert shard_of("default", "model", 1) == 0


def test_an_operation_names_its_service():
    assert service_named("status", {"name": "a"}) == service_named(
        "restore.service", {"saved": {"name": "a"}}
    )
    for operation, arguments in ("secrets.get", {"name": "a"}), ("logs", {"name": None}), ("x", {"saved": 1}):
        assert service_named(operation, arguments) is None
