"""What every command shares: help, usage errors and safe output."""

from pathlib import Path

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
        "aiohttp",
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
