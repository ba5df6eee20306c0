"""A shell beside a service's workers, with their environment and in their directory."""

import asyncio
import os

from aiokt._client.client import AsyncClient
from aiokt._cluster.api import ClusterApi
from aiokt._cluster.shell import run_in_pod
from aiokt.wire.errors import Error

# The environment holds secrets, so it is left in a private file and never crosses a command line.
_SAVE = 'file=$(mktemp) && unset TERM && AIOKT_SHELL_DIR=$PWD sh -c "export -p" >"$file" && echo "$file"'
_ENTER = """
if [ -n "$1" ]; then . "$1"; rm -f "$1"; cd "$AIOKT_SHELL_DIR"; unset AIOKT_SHELL_DIR; fi
TERM=$2 exec "$(command -v bash || echo sh)"
"""


async def open_shell(client: AsyncClient, namespace: str, service: str, replica: str) -> int:
    """Run it on this terminal, and give its exit code."""
    local = (await client._session(namespace)).welcome["backend"] == "local"
    arguments = {"name": service, "replica": replica, "command": _SAVE}
    try:
        code, printed, _ = await client._operate("exec", arguments, namespace)
        saved = "" if code else printed.strip()
    except Error:
        if local:
            raise
        saved = ""  # a pod whose workers do not start is the one most in need of a shell
    command = ["sh", "-c", _ENTER, "sh", saved, os.environ.get("TERM", "xterm")]
    if local:
        return await (await asyncio.create_subprocess_exec(*command)).wait()
    return await run_in_pod(await asyncio.to_thread(ClusterApi.configured), namespace, replica, command)
