"""The installed `kt`, run as a user would run it."""

import contextlib
import json
import os
import pty
import subprocess
import sysconfig
from pathlib import Path

KT = str(Path(sysconfig.get_path("scripts"), "kt"))


class Kt:
    def __init__(self, directory, **variables):
        self.directory = directory
        self.variables = variables

    def using(self, **variables):
        return Kt(self.directory, **self.variables | variables)

    @contextlib.contextmanager
    def started(self, *words, **streams):
        streams = {
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.PIPE,
        } | streams
        env = os.environ | self.variables
        with subprocess.Popen([KT, *words], cwd=self.directory, env=env, text=True, **streams) as process:
            try:
                yield process
            finally:
                process.kill()

    def __call__(self, *words, code=0):
        with self.started(*words) as process:
            stdout, stderr = process.communicate()
        assert process.returncode == code, stdout + stderr
        return subprocess.CompletedProcess(words, code, stdout, stderr)

    def json(self, *words, code=0):
        return json.loads(self(*words, "--json", code=code).stdout)

    def refuses(self, *words, code=2):
        """Gives the error, which must be all that was printed."""
        done = self(*words, code=code)
        assert done.stdout == ""
        [line] = done.stderr.splitlines()
        assert line.startswith("error: ")
        return line

    def on_terminal(self, *words, typing=""):
        """Gives the exit code and all that the terminal received."""
        ours, theirs = pty.openpty()
        colourful = self.using(TERM="xterm", COLUMNS="150", NO_COLOR="")
        with (
            open(ours, "r+b", buffering=0) as terminal,
            colourful.started(*words, stdin=theirs, stdout=theirs, stderr=theirs) as process,
        ):
            os.close(theirs)
            terminal.write(typing.encode())
            shown = b""
            with contextlib.suppress(OSError):  # how Linux reports the end
                while data := terminal.read(4096):
                    shown += data
            return process.wait(), shown.decode()
