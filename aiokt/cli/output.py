"""Printing. Results go to stdout and all else to stderr. Text is never read as markup or as escapes."""

import dataclasses
import functools
import json
import re
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import typer

if TYPE_CHECKING:
    from rich.console import Console, RenderableType
    from rich.text import Text

# Control characters but for tab and newline, those that reorder text, and lone surrogates.
_UNSAFE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_COLOURING = re.compile("\x1b\\[[0-9;]*m")
_STATE_STYLES = {
    **dict.fromkeys(["ready", "serving", "succeeded", "deployed"], "green"),
    **dict.fromkeys(["pending", "starting", "updating", "candidate", "queued", "degraded"], "yellow"),
    **dict.fromkeys(["unhealthy", "unavailable", "failed"], "red"),
    **dict.fromkeys(["idle", "retired", "draining", "terminating", "stopping", "unchanged"], "dim"),
}


@functools.cache
def console(*, stderr: bool = False) -> "Console":
    from rich.console import Console

    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def harmless(text: object) -> str:
    """`text` without its colours, and with whatever else would steer a terminal spelled out."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], _COLOURING.sub("", str(text)))


def say(text: object = "", style: str = "", *, stderr: bool = False) -> None:
    """Print a line, unwrapped. `style` is Rich's, and counts only on a terminal."""
    stream = sys.stderr if stderr else sys.stdout
    if style and stream.isatty():
        console(stderr=stderr).print(harmless(text), style=style, soft_wrap=True)
    else:
        encoding = stream.encoding or "utf-8"
        print(harmless(text).encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


def note(text: object) -> None:
    """Progress, or anything else that is not the result."""
    say(text, "dim", stderr=True)


def warn(text: object) -> None:
    say(f"warning: {text}", "yellow", stderr=True)


def print_json(data: object, *, one_line: bool = False) -> None:
    """Dataclasses print with all their fields. A stream of documents takes `one_line`."""
    print(json.dumps(data, indent=None if one_line else 2, default=_as_data), flush=True)


def print_result(value: object, as_json: bool, *, one_line: bool = False) -> None:
    """What a user's code returned. Text prints bare, unless JSON is asked for."""
    if isinstance(value, str) and not as_json:
        say(value)
        return
    try:
        print_json(value, one_line=one_line)
    except TypeError:  # keys that JSON has no form for
        print_json(repr(value))


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> "RenderableType":
    """None shows as "-". A column headed "state" is coloured."""
    from rich.table import Table

    grid = Table(box=None, pad_edge=False, header_style="bold")
    for header in headers:
        grid.add_column(header.upper(), overflow="fold")
    for row in rows:
        grid.add_row(*(_styled(header, cell) for header, cell in zip(headers, row, strict=True)))
    return grid


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """When piped, each row is one line however long, and columns are at least two spaces apart."""
    if sys.stdout.isatty():
        console().print(table(headers, rows))
    else:
        say("\n".join(_aligned([[header.upper() for header in headers], *rows])))


def field_lines(fields: Mapping[str, object]) -> list[str]:
    """A line for each name and value, without those that are None."""
    return _aligned([[f"{name}:", value] for name, value in fields.items() if value is not None])


def print_fields(fields: Mapping[str, object]) -> None:
    say("\n".join(field_lines(fields)))


def confirm(question: str, yes: bool) -> None:
    """Return only if the user agrees, now or by --yes."""
    if yes:
        return
    if not sys.stdin.isatty():
        raise ValueError(f"there is no terminal to ask on, so pass --yes: {question}")
    typer.confirm(harmless(question), abort=True, err=True)


def age(since: float) -> str:
    return _span(max(time.time() - since, 0))


def until(moment: float) -> str:
    return f"in {_span(max(moment - time.time(), 0))}"


def _span(seconds: float) -> str:
    units = (("d", 86400), ("h", 3600), ("m", 60))
    return next((f"{seconds // n:.0f}{unit}" for unit, n in units if seconds >= 2 * n), f"{seconds:.0f}s")


def size(amount: float) -> str:
    units = (("Ti", 2**40), ("Gi", 2**30), ("Mi", 2**20), ("Ki", 2**10))
    return next((f"{amount / n:.4g}{unit}" for unit, n in units if amount >= n), f"{amount:.0f}")


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _as_data(value: Any) -> object:
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, set | frozenset):
        return list(value)
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _cell(value: object) -> str:
    return " ".join(harmless("" if value is None else value).split()) or "-"


def _styled(header: str, value: object) -> "Text":
    from rich.text import Text

    return Text(_cell(value), _STATE_STYLES.get(str(value), "") if header.lower() == "state" else "")


def _aligned(rows: Sequence[Sequence[object]]) -> list[str]:
    cells = [[_cell(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
