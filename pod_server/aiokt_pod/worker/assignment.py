"""What a pod server and a worker say to each other, apart from calls.

The first call on their channel is the operation "load", with an Assignment; it answers with an
Interface. After that, all is notes about the session:

    to the worker     ping, draining (whether it is), stop, hand_back (calls that may wait for a thread)
    to the server     pong, stopping, health (why the check failed, or None), models (those that it holds),
                      handed_back
"""

import signal
from dataclasses import dataclass

from aiokt.wire.schema.spec import Distribution, Target

ALL_STACKS, ABANDONED_STACKS = b"a", b"b"  # the requests on the stack socket
# Not SIGUSR1 or SIGUSR2, which trainers use. macOS has no real-time signals.
STACK_SIGNAL: int = getattr(signal, "SIGINFO", None) or getattr(signal, "SIGRTMAX") - 3  # noqa: B009


@dataclass(frozen=True)
class Assignment:
    target: Target
    service: str
    replica: str
    revision: int
    directory: str
    env: dict[str, str]
    threads: int
    project_path: tuple[str, ...]  # sys.path is this, then `library_path`, then `runtime`
    library_path: tuple[str, ...] | None = None  # None: the interpreter's own
    runtime: str | None = None
    script: str | None = None  # a file, which need not be under `directory`
    pickled: str | None = None  # a file
    init_args: str | None = None  # a file
    init_codec: str = "msgpack"
    distribution: Distribution | None = None
    rank: int | None = None  # None outside a gang
    world_size: int = 1
    argv: str | None = None  # a file
    allows_pickle: bool = False
    has_gpus: bool = False
