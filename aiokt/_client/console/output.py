"""What the client prints: a service's lines on stdout, and its own notices on stderr."""

import contextlib
import sys
from typing import TextIO


def print_lines(source: str, lines: bytes | str) -> None:
    text = lines.decode(errors="replace") if isinstance(lines, bytes) else lines
    prefix = f"({source}) "
    _write(sys.stdout, prefix + text.replace("\n", "\n" + prefix) + "\n")


def show(text: str) -> None:
    _write(sys.stdout, text)


def notice(text: str) -> None:
    _write(sys.stderr, f"aiokt: {text}\n")


def _write(stream: TextIO | None, text: str) -> None:
    if stream is None:
        return
    with contextlib.suppress(OSError, ValueError):  # no call fails because no one reads its output
        try:
            stream.write(text)
        except UnicodeEncodeError as error:
            encoding = getattr(stream, "encoding", None) or error.encoding
            stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()
