"""A Python process at a pseudo-terminal, and someone typing at it."""

import os
import re
import select
import subprocess
import sys
import textwrap
import time

_PRELUDE = """
import asyncio, fcntl, os, termios
import aiokt as kt
fcntl.ioctl(0, termios.TIOCSCTTY, 0)
"""


class Terminal:
    def __init__(self, source, **environment):
        self._master, slave = os.openpty()
        self._unread = b""
        self.process = subprocess.Popen(
            [sys.executable, "-c", _PRELUDE + textwrap.dedent(source)],
            env=os.environ | {"PYTHON_COLORS": "0"} | environment,  # from 3.13, tracebacks are coloured
            start_new_session=True,
            stdin=slave,
            stdout=slave,
            stderr=slave,
        )
        os.close(slave)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._master)

    def type(self, keys):
        os.write(self._master, keys.encode())

    def until(self, pattern, timeout=60):
        """All that is shown up to the end of the next match."""
        deadline = time.monotonic() + timeout
        while not (match := re.search(pattern.encode(), self._unread)):
            ready = select.select([self._master], [], [], max(deadline - time.monotonic(), 0))[0]
            try:
                data = os.read(self._master, 1 << 16) if ready else b""
            except OSError:  # the process has ended
                data = b""
            assert data, f"{pattern!r} never came after:\n{self._unread.decode(errors='replace')[-3000:]}"
            self._unread += data
        shown, self._unread = self._unread[: match.end()], self._unread[match.end() :]
        return shown.decode().replace("\r\n", "\n")

    def prompt(self):
        return self.until(r"\(Pdb[^)]*\) ")

    def command(self, line):
        """What a command shows, without its echo or the next prompt."""
        self.type(line + "\n")
        return self.prompt().removeprefix(line + "\n").rpartition("(Pdb")[0].strip()
