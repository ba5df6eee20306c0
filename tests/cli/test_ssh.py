"""`kt ssh`, on both backends."""

import os
import pty
import subprocess
import sys
import termios

import pytest

import aiokt as kt
from support.command import KT, Kt
from support.stock_targets import where


@pytest.fixture(scope="module")
def remote(backend):
    return kt.fn(where).to(kt.Compute(cpus="10m", env_vars={"GREETING": "it's $HOME"}))


def read_until(terminal, wanted):
    seen = b""
    while wanted.encode() not in seen:
        try:
            seen += (data := os.read(terminal, 4096))
        except OSError:
            data = b""
        assert data, seen.decode()


def test_a_terminal_with_the_workers_environment(remote):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(ours, (31, 97))
    before = termios.tcgetattr(ours)
    command = [KT, "ssh", remote.service_name]
    shell = subprocess.Popen(command, preexec_fn=lambda: os.login_tty(theirs))
    os.close(theirs)
    try:
        os.write(ours, b'echo "<$GREETING|$(pwd -P)>"\n')
        read_until(ours, f"<it's $HOME|{remote()}>")
        os.write(ours, b'until [ "$(stty size)" = "31 97" ]; do sleep 0.1; done; echo $((6 * 7))!\n')
        read_until(ours, "42!")
        os.write(ours, b"exit 7\n")
        assert shell.wait() == 7
        assert termios.tcgetattr(ours) == before
    finally:
        shell.kill()
        shell.wait()
        os.close(ours)


def test_a_script_on_standard_input(remote):
    command = [KT, "ssh", remote.service_name, "--pod", "0"]
    done = subprocess.run(command, input="echo out; echo err >&2\n", capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "out\n", "err\n")


def test_a_replica_that_is_not_there(remote, tmp_path):
    assert "has no replica '5'. It has " in Kt(tmp_path).refuses("ssh", remote.service_name, "-p", "5")


def test_a_handles_shell_goes_through_its_own_client(remote, backend, tmp_path):
    if backend != "local":
        pytest.skip("a shell in a pod needs the cluster that the settings name")
    (tmp_path / "shell.py").write_text(
        "import aiokt as kt\n"
        f"handle = kt.Fn.from_name({remote.service_name!r}, client=kt.AsyncClient())\n"
        "kt.config.backend = 'kubernetes'\n"
        "raise SystemExit(handle.compute.ssh())\n"
    )
    command = [sys.executable, tmp_path / "shell.py"]
    done = subprocess.run(command, input='echo "$GREETING"\n', capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "it's $HOME\n"), done.stderr
