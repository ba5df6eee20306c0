"""What a worker says in place of opening a debugger."""

import sys


def warn_skipped(what: str, why: str) -> None:
    print(f"aiokt: skipped {what}: {why}", file=sys.stderr)
