"""pdb in a worker, driven from its caller's terminal."""

import asyncio
import re
import signal
import sys

import pytest

import aiokt as kt
from aiokt._client.client import default_client
from support.callers import small
from support.suspects import Suspects, meeting, ranked
from support.terminals import Terminal

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
async def suspects(backend):
    return await kt.cls(Suspects).to_async(small())


def at_terminal(handle, *lines):
    lookup = f"remote = kt.{type(handle).__name__}.from_name({handle.service_name!r})"
    return Terminal("\n".join([lookup, *lines]))


async def test_pdb_true_stops_at_the_first_line_of_every_kind_of_target(suspects):
    with at_terminal(
        suspects,
        "print('gave', remote.plain(1, pdb=True))",
        "print('gave', remote.waiting.options(pdb=True)(2))",
        "print('gave', *remote.counting(3, debug=True))",
        "print('gave', *remote.trickling(4, pdb=True))",
        "print('gave', remote.plain(5))",
    ) as terminal:
        for x, name in enumerate(["plain", "waiting", "counting", "trickling"], 1):
            assert f"{name}()\n-> doubled = x * 2" in terminal.prompt()
            terminal.command("next")
            assert terminal.command("p doubled") == str(2 * x)
            assert "aiokt_pod" not in terminal.command("where")
            terminal.command("doubled += 100")
            terminal.type("continue\n")
            terminal.until(f"gave {100 + 2 * x}")
        assert "Pdb" not in terminal.until("gave 10")


async def test_stepping_past_the_end_finishes_the_call(suspects):
    calls = "print('gave', remote.plain(1, pdb=True))", "print('gave', remote.waiting(1, pdb=True))"
    with at_terminal(suspects, *calls) as terminal:
        for step in "step", "next":
            shown = terminal.prompt()
            while "gave 2" not in shown:
                assert set(re.findall(r"^> .*/(\w+\.py)\(", shown, re.MULTILINE)) == {"suspects.py"}
                terminal.type(step + "\n")
                shown = terminal.until(r"\(Pdb\) |gave 2")


async def test_breakpoints_last_for_their_own_call(suspects):
    line = Suspects.plain.__code__.co_firstlineno + 2
    with at_terminal(suspects, "for x in 1, 2: print('gave', remote.plain(x, pdb=True))") as terminal:
        terminal.prompt()
        terminal.command(f"break {line}")
        assert "-> return doubled" in terminal.command("continue")
        assert "gave 2" in terminal.command("continue")
        assert terminal.command("break") == ""
        terminal.type("continue\n")
        assert "Pdb" not in terminal.until("gave 4")


async def test_a_session_with_long_output_while_other_calls_run(suspects):
    with at_terminal(suspects, "print('gave', remote.stops('é'))") as terminal:
        assert "before the stop" in terminal.prompt()
        assert await suspects.plain(4) == 8
        assert terminal.command("print(x * 300_000)") == "é" * 300_000
        assert "NameError" in terminal.command("p missing")
        terminal.command("x = 'ü'")
        terminal.type("c\n")
        terminal.until("gave ü")


async def test_a_stopped_loop_keeps_its_worker_and_the_callers_loop_runs(suspects):
    pid = await suspects.pid()
    script = """
import signal
async def main():
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, print, 'the loop runs')
    print('gave', await remote.stops_the_loop(7, async_=True))
asyncio.run(main())"""
    with at_terminal(suspects, script) as terminal:
        assert "stops_the_loop()" in terminal.prompt()
        terminal.process.send_signal(signal.SIGUSR1)
        terminal.until("the loop runs\r\n")
        async for status in default_client().watch(suspects.service_name):
            if status.replicas[0].state != "ready":  # the pod has noticed the silence
                break
        assert terminal.command("p x") == "7"
        terminal.type("c\n")
        terminal.until("gave 7")
    assert await suspects.pid() == pid


@pytest.mark.parametrize("method", ["stops", "stops_the_loop"])
async def test_leaving_ends_the_target(suspects, method):
    script = f"""
for _ in range(3):
    try:
        remote.{method}(1)
    except BaseException as error:
        print('raised', type(error).__name__, 'here')
    print('still reads', input())"""
    with at_terminal(suspects, script) as terminal:
        for keys, raised in ("quit\n", "BdbQuit"), ("\x04", "BdbQuit"), ("\x03", "KeyboardInterrupt"):
            terminal.prompt()
            terminal.type(keys)
            terminal.until(f"raised {raised} here")
            assert await suspects.next_ending() == "BdbQuit"
            terminal.type("this\n")
            terminal.until("still reads this")


async def test_with_no_terminal_it_is_skipped_with_a_warning(suspects, capsys):
    assert await asyncio.gather(suspects.stops(1), suspects.stops_the_loop(2)) == [1, 2]
    assert capsys.readouterr().out.count("skipped the breakpoint at") == 2
    assert await suspects.plain(1, pdb=True) == 2
    assert "skipped pdb=True" in capsys.readouterr().err


async def test_a_job_never_stops(suspects):
    with at_terminal(suspects, "print('gave', remote.stops.options(pdb=True).spawn(3).result())") as terminal:
        assert "a job has no terminal" in terminal.until("gave 3")


async def test_a_call_token_gets_no_debugger(suspects):
    token = await default_client()._operate("tokens.create", {"name": "no-debugger", "scope": "call"})
    script = f"""
        client = kt.AsyncClient(token=os.environ["CALL_TOKEN"])
        remote = kt.Cls.from_name({suspects.service_name!r}, client=client)
        print("gave", remote.stops(1))
        remote.plain(1, pdb=True)
    """
    with Terminal(script, CALL_TOKEN=token) as terminal:
        assert "skipped the breakpoint" in terminal.until("gave 1")
        terminal.until("AuthError: pdb=True needs a token of scope deploy")


async def test_ranks_take_turns(backend):
    gang = await kt.fn(ranked).to_async(small().distribute("spmd", workers=2, num_proc=2))
    with at_terminal(gang, "print('gave', remote())") as terminal:
        for _ in range(4):
            (rank,) = re.findall(r"\(Pdb rank (\d)\)", terminal.prompt())
            assert terminal.command("p rank") == rank
            terminal.command("rank *= 10")
            terminal.type("c\n")
        terminal.until(r"gave \[0, 10, 20, 30\]")


async def test_a_rank_that_steps_into_a_collective_lets_the_others_in(backend):
    gang = await kt.fn(meeting).to_async(small().distribute("spmd", workers=1, num_proc=2))
    with at_terminal(gang, "print('gave', remote())") as terminal:
        first = terminal.prompt()
        if sys.version_info >= (3, 13):  # pdb stops on the line of `breakpoint()`, not after it
            terminal.type("next\n")
            first = terminal.prompt()
        assert "-> _meet(rank)" in first
        terminal.type("next\n")
        assert terminal.prompt()[-3] != first[-3]
        assert "-> return rank" in terminal.command("continue")
        terminal.type("continue\n")
        terminal.until(r"gave \[0, 1\]")
