"""The commands that work on services, against one deploy of a decorated file."""

import json

import pytest

from support.command import Kt
from support.trees import write_tree

SERVICES = """
import asyncio

import aiokt as kt

VERSION = 1


@kt.async_
@kt.compute(cpus=0.1, name="adder")
def add(a, b):
    print("adding [bold]now[/] \\x1b[2J")
    return a + b


@kt.compute(init_args={"step": 10}, labels={"team": "search"})
class Counter:
    def __init__(self, step):
        self.step = step

    async def after(self, number):
        return await add(number, self.step)

    def count(self, n):
        yield from ({"i": i} for i in range(n))

    def version(self):
        return VERSION, isinstance(self, Counter)

    async def hang(self):
        await asyncio.Event().wait()
"""


@pytest.fixture(scope="module")
def kt(tmp_path_factory):
    project = write_tree(tmp_path_factory.mktemp("project"), {"services.py": SERVICES})
    kt = Kt(project, AIOKT_NAMESPACE="cli-services", AIOKT_USERNAME="ada")
    deployed = {each["name"]: each["state"] for each in kt.json("deploy", "services.py")}
    assert deployed == {"ada-adder": "deployed", "ada-counter": "deployed"}
    yield kt
    assert kt.json("teardown", "services.py", "--yes") == {"removed": ["ada-adder", "ada-counter"]}


def test_a_call_prints_its_result_and_keeps_logs_apart(kt):
    done = kt("call", "adder", "1", "--kwargs", '{"b": 2}')
    assert done.stdout == "3\n"
    assert "adding [bold]now[/] \\x1b[2J" in done.stderr
    assert kt("call", "adder", "a", '"1"').stdout == "a1\n"
    assert kt("call", "counter.count", "2").stdout == '{"i": 0}\n{"i": 1}\n'

    code, shown = kt.on_terminal("logs", "adder", "--tail", "1", "--pod", "0")
    assert code == 0 and shown.endswith(") adding [bold]now[/] \\x1b[2J\r\n")


def test_a_decorated_object_is_plain_in_its_own_pod_and_a_handle_in_another(kt):
    assert kt.json("call", "counter.version")[1] is True
    assert kt.json("call", "counter.after", "5") == 15


def test_failed_calls_have_their_exit_codes(kt):
    failed = kt("call", "adder", "1", "null", code=1).stderr
    assert "return a + b" in failed and failed.splitlines()[-1].startswith("error: TypeError: unsupported")
    assert "after, count" in kt.refuses("call", "counter")
    kt.refuses("call", "counter.nope", code=3)
    kt.refuses("call", "nobody", code=3)
    kt.refuses("call", "counter.hang", "--timeout", "0.2", code=6)


def test_tables_are_plain_when_piped_and_coloured_on_a_terminal(kt):
    header, row = (line.split() for line in kt("list", "--tag", "add").stdout.splitlines())
    assert (header[:4], row[:4]) == (["NAME", "KIND", "STATE", "READY"], ["ada-adder", "fn", "ready", "1/1"])
    assert "\x1b[32mready" in kt.on_terminal("status", "adder")[1]
    described = [line.split() for line in kt("describe", "counter").stdout.splitlines()]
    assert ["compute.labels.team:", "search"] in described


def test_completion_offers_service_names(kt):
    completing = kt.using(_KT_COMPLETE="complete_bash", COMP_WORDS="kt logs ada-c", COMP_CWORD="2")
    assert completing().stdout.split() == ["ada-counter"]


def test_a_watch_sees_scaling_and_a_replica_can_be_ended(kt):
    with kt.started("status", "adder", "--watch", "--json") as watch:
        assert json.loads(watch.stdout.readline())["desired_replicas"] == 1
        first, _ = (replica["name"] for replica in kt.json("scale", "adder", "2")["replicas"])
        assert any(json.loads(line)["desired_replicas"] == 2 for line in watch.stdout)
    replicas = kt.json("terminate-replica", "adder", "0")["replicas"]
    assert first not in [replica["name"] for replica in replicas if replica["state"] == "ready"]
    kt("scale", "adder", "1")


def test_a_replicas_index_is_one_of_the_service_that_is_to_change(kt):
    """With this prefix, a lookup of the same name would try only another service."""
    refusal = kt.using(AIOKT_PREFIX="ci").refuses("terminate-replica", "ada-adder", "7")
    assert "ada-adder has no replica '7'. It has ada-adder-" in refusal


def test_one_service_is_redeployed_and_rolled_back(kt):
    write_tree(kt.directory, {"services.py": SERVICES.replace("VERSION = 1", "VERSION = 2")})
    code, shown = kt.on_terminal("deploy", "services.py:Counter")
    assert code == 0 and "deployed" in shown and "adder" not in shown
    assert kt.json("call", "counter.version")[0] == 2
    kt("rollback", "counter")
    assert kt.json("call", "counter.version")[0] == 1


def test_teardown_asks_first_and_spares_what_is_not_yours(kt):
    assert "--yes" in kt.refuses("teardown", "adder")
    assert kt.on_terminal("teardown", "--all", typing="n\n")[0] == 1
    kt.refuses("teardown", "adder", "--exact-match", "--yes", code=3)
    assert kt.using(AIOKT_USERNAME="bob").json("teardown", "--all", "--yes") == {"removed": []}
    assert len(kt.json("list")) == 2
