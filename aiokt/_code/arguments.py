"""The command line of the program that deploys, which the code that a worker imports may read."""

import json
import os
import secrets
import sys
from pathlib import Path

from aiokt._code.locate import real_name
from aiokt._code.project import is_installed, namespace_of

# A spec shows the blob's digest, from which a short password among the flags could otherwise be guessed.
_SALT = secrets.token_hex(16)


def pack_arguments(*, as_typed: bool) -> bytes | None:
    """A script that runs again needs them `as_typed`, since it may take words out of `sys.argv`."""
    file = namespace_of(sys.modules.get("__main__")).get("__file__")
    if not isinstance(file, str) or _is_a_tool(Path(file)):
        return None
    words = [str(word) for word in (_typed_after(file) if as_typed else sys.argv[1:])]
    return json.dumps({"arguments": words, "salt": _SALT}).encode() if words else None


def _is_a_tool(program: Path) -> bool:
    """Such as pytest, a notebook's kernel or `kt`, whose flags are not meant for the user's code."""
    is_ours = (real_name("__main__") or "").partition(".")[0] == "aiokt"
    is_command = program.parent.name == "bin" and program.suffix != ".py"
    return is_ours or is_command or is_installed(os.path.abspath(program))


def _typed_after(file: str) -> list[str]:
    module = (real_name("__main__") or "").removesuffix(".__main__")
    for index, word in enumerate(sys.orig_argv[1:], 2):
        if word in sys.argv[:1] or os.path.abspath(word) == file or word.removeprefix("-m") == module != "":
            return sys.orig_argv[index:]
    return sys.argv[1:]
