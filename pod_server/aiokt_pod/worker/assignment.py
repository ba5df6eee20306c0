"""What a pod server and a worker say to each other, apart from calls.

The first call on their channel is the operation "load", with an Assignment; it answers with an
Interface. A spare may get "preload" before it, and a class "edit.stage" and "edit.commit" later. Any of
them may answer `{"unfit": why}`, if it takes another worker. All else is notes about the session:

    to the worker     ping, draining (whether it is), stop, hand_back (calls that may wait for a thread),
                      edit.discard
    to the server     pong, stopping, health (why the check failed, or None), models (those that it holds),
                      handed_back, advice (for the deployer)
"""

import re
import signal
from dataclasses import dataclass, replace

from aiokt.wire.schema.spec import Distribution, Target

ALL_STACKS, ABANDONED_STACKS = b"a", b"b"  # the requests on the stack socket
# Not SIGUSR1 or SIGUSR2, which trainers use. macOS has no real-time signals.
STACK_SIGNAL: int = getattr(signal, "SIGINFO", None) or getattr(signal, "SIGRTMAX") - 3  # noqa: B009
_PASSING = re.compile(
    r"_|(OLD)?PWD|SHLVL|COLUMNS|LINES|WINDOWID|GPG_TTY|PYTEST_CURRENT_TEST|(I?TERM|TMUX|SSH|VSCODE)(_.*)?"
)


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
    checkout: str | None = None
    preload: tuple[str, ...] = ()
    mounts: tuple[str, ...] = ()  # links in `directory`

    def to_preload(self) -> "Preload | None":
        """What a spare needs in order to take an assignment like this one."""
        of_image = tuple(path for path in self.project_path if not path.startswith(str(self.checkout)))
        return (
            Preload(self.preload, self.env, of_image, self.library_path, self.runtime)
            if self.preload
            else None
        )


@dataclass(frozen=True)
class Preload:
    modules: tuple[str, ...]
    env: dict[str, str]
    image_path: tuple[str, ...] = ()  # what comes after the project in `project_path`
    library_path: tuple[str, ...] | None = None
    runtime: str | None = None

    def serves(self, other: "Preload") -> bool:
        """Whether what it imported is as `other` would. A gang's port is read only when it forms."""
        differing = set(differing_variables(self.env, other.env)) - {"MASTER_PORT"}
        return not differing and replace(self, env={}) == replace(other, env={})


def differing_variables(one: dict[str, str], other: dict[str, str]) -> list[str]:
    """Without those that differ from one shell, or one command, to the next."""
    return [name for name in one | other if one.get(name) != other.get(name) and not _PASSING.fullmatch(name)]
