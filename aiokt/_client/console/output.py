"""What the client prints: a service's lines on stdout, and its own notices on stderr."""

import contextlib
import os
import sys
from collections.abc import Callable
from typing import TextIO

from aiokt._resources.logging_config import LevelFilter, LoggingConfig

Printer = Callable[[str, bytes | str], None]


def print_lines(source: str, lines: bytes | str) -> None:
    text = lines.decode(errors="replace") if isinstance(lines, bytes) else lines
    prefix = f"({source}) "
    _write(sys.stdout, prefix + text.replace("\n", "\n" + prefix) + "\n")


def printer_for(config: LoggingConfig) -> Printer:
    if config.include_name and config.level in ("debug", "info"):
        return print_lines
    level = LevelFilter(config.level)

    def print_some(source: str, lines: bytes | str) -> None:
        text = lines.decode(errors="replace") if isinstance(lines, bytes) else lines
        prefix = f"({source}) " if config.include_name else ""
        show("".join(f"{prefix}{line}\n" for line in text.split("\n") if level.passes(source, line)))

    return print_some


def show(text: str) -> None:
    _write(sys.stdout, text)


def notice(text: str) -> None:
    _write(sys.stderr, f"aiokt: {text}\n")


def can_redraw() -> bool:
    try:
        return sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
    except (AttributeError, ValueError):  # None, or closed
        return False


def redraw(text: str) -> None:
    """A notice in place of the terminal's current line, cut at its edge. No text clears the line."""
    _write(sys.stderr, f"\r\x1b[K\x1b[?7laiokt: {text}\x1b[?7h\r" if text else "\r\x1b[K")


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
