import os
import re
import signal
from pathlib import Path

import psutil
import typer

from aiokt.cli import _application, output


def commands(command, path=()):
    yield " ".join(path), command
    for name, child in getattr(command, "commands", {}).items():
        yield from commands(child, (*path, name))


def test_help_loads_no_server_or_kubernetes_library(kt):
    done = kt.using(PYTHONPROFILEIMPORTTIME="1")("--help")
    loaded = {line.rpartition("|")[2].strip().partition(".")[0] for line in done.stderr.splitlines()}
    assert "typer" in loaded and "deploy" in done.stdout
    heavy = {
        "aiokt_gateway",
        "aiokt_pod",
        "kubernetes_asyncio",
        "starlette",
        "uvicorn",
        "websockets",
        "httpx",
    }
    assert not loaded & heavy


def test_every_command_has_an_example_and_is_in_the_manual():
    manual = (Path(__file__).parents[2] / "docs/cli.md").read_text()
    for name, command in commands(typer.main.get_command(_application())):
        assert f"kt {name}" in command.epilog
        assert f"kt {name}" in manual


def test_a_mistyped_command_or_option_gets_one_line(kt):
    assert "deploy" in kt.refuses("deplyo")
    assert "--follow" in kt.refuses("logs", "x", "--folow")
    assert "namespace must be" in kt.refuses("list", "-n", "No Good")


def test_text_cannot_steer_the_terminal():
    text = "\x1b[31mred\x1b[0m \x1b]0;title\x07 \r\x9b2J \u202e \udc80 é\ttab"
    assert output.harmless(text) == "red \\x1b]0;title\\x07 \\r\\x9b2J \\u202e \\udc80 é\ttab"


def test_settings_are_saved_listed_and_unset(alone):
    assert alone("config", "set", "username", "Ada_L").stdout == "username: ada-l\n"
    assert "secret" not in alone("config", "set", "token", "secret").stdout
    assert alone("config", "get", "username").stdout == "ada-l\n"
    assert "overrides" in alone.using(KT_USERNAME="bob")("config", "unset", "username").stderr
    listed = {row["key"]: row["value"] for row in alone.json("config", "list")}
    assert (listed["username"], listed["token"]) == (None, "<hidden>")
    assert "did you mean 'namespace'" in alone.refuses("config", "set", "namspace", "x")


def test_a_gateway_in_the_foreground_its_tokens_and_its_end(alone):
    assert alone.json("local", "status", code=5)["running"] is False
    ours, theirs = os.pipe()
    words = ("gateway", "--port", "0", "--ready-fd", str(theirs))
    with open(ours) as ready, alone.started(*words, pass_fds=[theirs]) as gateway:
        os.close(theirs)
        assert ready.readline() == "ready\n"
        status = alone.json("local", "status")
        assert status["pid"] == gateway.pid
        token = alone("token", "create", "web").stdout.strip()
        assert alone.json("token", "list") == [{"name": "web", "scope": "call"}]

        visitor = alone.using(AIOKT_API_URL=status["url"], AIOKT_TOKEN=token)
        assert visitor("token").stdout == f"{token}\n"
        assert visitor.json("list") == []
        visitor.refuses("token", "list", code=4)
        alone("token", "revoke", "web", "--yes")
        visitor.refuses("list", code=4)

        alone("local", "stop")
        assert gateway.wait() == 0


def leftovers(directory):
    found = [path.name for path in directory.iterdir()]
    for process in psutil.process_iter(["environ", "cmdline", "status"]):
        if any(f"{directory}/" in value for value in (process.info["environ"] or {}).values()):
            found.append(process.info["cmdline"])
    return found


def test_the_demo_shows_everything_ignores_settings_and_leaves_nothing(alone, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    shown = alone.using(TMPDIR=str(scratch), AIOKT_BACKEND="kubernetes")("demo").stdout
    before, after = re.findall(r"\d+ on (\S+), \d+ on (\S+)", shown)
    assert before == after
    assert re.search(
        r"\d+ branches .*\n\(\S+\) \S+ has \d+ functions.*SyntaxError.* \d+ lines  ", shown, re.S
    )
    assert leftovers(scratch) == []
    assert not (tmp_path / "home").exists()


def test_an_interrupted_demo_leaves_nothing(alone, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    with alone.using(TMPDIR=str(scratch)).started("demo") as demo:
        next(line for line in demo.stdout if line.startswith("2."))
        assert len(leftovers(scratch)) > 3
        demo.send_signal(signal.SIGINT)
        assert (demo.communicate()[1], demo.returncode) == ("", 130)
    assert leftovers(scratch) == []
