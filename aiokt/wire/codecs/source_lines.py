"""The source of code that goes by value, so that a worker's tracebacks name its file or cell and show it."""

import linecache
import os
import sys
import types

Lines = dict[str, dict[int, str]]  # By file name, then by line number.


def record(code: types.CodeType, lines: Lines) -> str:
    """Give the file name for `code` to have, and add its own lines, since the rest may hold anything."""
    name = _cell_of(code.co_filename) or code.co_filename
    if name != "<string>":  # Generated code shares that name with `python -c`.
        last = max((end or 0 for _, end, _, _ in code.co_positions()), default=0)
        text = linecache.getlines(code.co_filename)[code.co_firstlineno - 1 : last]
        lines.setdefault(name, {}).update(enumerate(text, code.co_firstlineno))
    return name


def install(lines: Lines) -> None:
    for name, numbered in lines.items():
        if numbered and not os.path.exists(name):
            text = [numbered.get(number, "\n") for number in range(1, max(numbered) + 1)]
            linecache.cache[name] = sum(map(len, text)), None, text, name  # With no time, it never expires.


def _cell_of(file: str) -> str | None:
    """A Jupyter kernel names a cell's file by a hash, and keeps the cell's number to itself."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    describe = getattr(getattr(shell, "compile", None), "format_code_name", None)
    return f"<{' '.join(words)}>" if describe and (words := describe(file)) else None
