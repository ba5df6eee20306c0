"""A gateway that is run by hand, with `kt local` and `kt token`."""

import os
import subprocess
import sys

import pytest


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
        holder = visitor.using(AIOKT_TOKEN=alone("token", "create", "ci", "--scope", "deploy").stdout.strip())
        revoked = holder("token", "revoke", "ci", "--yes")
        assert revoked.stdout == "Revoked ci.\n" and "the token in use" in revoked.stderr

        alone("local", "stop")
        assert gateway.wait() == 0


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("--port 70000", "not a port"),
        ("--idle-exit soon", "not a number of seconds"),
        ("--tls-cert cert.pem", "go together"),
        ("--backend kubernetes", "needs --data"),
    ],
)
def test_bad_options_are_refused(arguments, complaint):
    command = [sys.executable, "-m", "aiokt_gateway", *arguments.split()]
    ran = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert ran.returncode == 2 and complaint in ran.stderr
