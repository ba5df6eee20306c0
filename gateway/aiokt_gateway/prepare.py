"""`python -m aiokt_gateway.prepare`: what `kt install` runs in a pod before gateways share their state.

Progress goes to stdout. The outcome goes to a file: the database's identity, or else why it failed.
"""

import argparse
import asyncio
import contextlib
import functools
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from aiokt.wire.errors import Error
from aiokt_gateway.settings import SharedState
from aiokt_gateway.store.lock import sole_use_of


def main(arguments: Sequence[str] | None = None) -> None:
    options = _parse(arguments)
    # Process 1 has no default handlers, and all that is done here can be cut short and repeated.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(128 + signal.SIGTERM))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])  # the pod's bootstrap holds it back
    try:
        shared = SharedState.from_environment()
        with sole_use_of(options.move) if options.move else contextlib.nullcontext():
            identity = asyncio.run(_prepare(shared, options))
    except ModuleNotFoundError as error:
        failure = f"the gateway's image lacks {error.name}. Install aiokt[shared] in it"
    except (Error, OSError, ValueError) as error:
        failure = str(error)
    else:
        options.outcome.write_text(identity, encoding="utf-8")
        return
    options.outcome.write_text(failure, encoding="utf-8")
    sys.exit(1)


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m aiokt_gateway.prepare", description=__doc__)
    add = parser.add_argument
    add("--outcome", type=Path, default=Path("/dev/termination-log"), metavar="FILE")
    add("--identity", help="that of the database which this installation has used so far")
    add("--running", nargs="*", default=[], metavar="NAME", help="this installation's gateways")
    add("--move", type=Path, metavar="DIRECTORY", help="also copy this lone gateway's data")
    return parser.parse_args(arguments)


async def _prepare(shared: SharedState, options: argparse.Namespace) -> str:
    from aiokt_gateway.store.identity import check_shared_state
    from aiokt_gateway.store.move import move_rows
    from aiokt_gateway.store.objects.moving import move_blobs

    identity = await check_shared_state(shared, options.identity, set(options.running))
    if options.move:
        say = functools.partial(print, flush=True)
        await move_blobs(options.move, shared, say)
        await move_rows(options.move, shared, say)
    return identity


if __name__ == "__main__":
    main()
    sys.stdout.flush()
    os._exit(0)  # all is done, and a native library's threads can crash an interpreter that shuts down
