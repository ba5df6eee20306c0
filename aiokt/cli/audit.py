"""`kt audit`: who asked for which change."""

import contextlib
import json
import time
from typing import Annotated, Any

import typer

from aiokt.cli import output
from aiokt.cli.lookup import client
from aiokt.cli.options import Json, Namespace, add_command


def register(app: typer.Typer) -> None:
    add_command(app, "audit", audit, "kt audit", "kt audit model --since 30d --json")


async def audit(
    name: Annotated[
        str | None,
        typer.Argument(metavar="[NAME]", help="The exact name of a service, token, secret or volume."),
    ] = None,
    tail: Annotated[
        int | None, typer.Option("-t", "--tail", min=0, help="How many: 100, or all that a search finds.")
    ] = None,
    since: Annotated[
        str | None, typer.Option(help="From this long ago, as 12h, or from a time, as 2026-03-01T14:30.")
    ] = None,
    namespace: Namespace = None,
    as_json: Json = False,
) -> None:
    """Show who deployed, scaled, removed or cancelled what, and who made a token."""
    from aiokt._client.connection.features import require_feature
    from aiokt._client.log_search import USUAL_TAIL, search_arguments
    from aiokt.wire.calls.operations import follow

    search = search_arguments(USUAL_TAIL if tail is None else tail, since, name, False)
    session = await client()._session()
    require_feature(session.welcome, "audit", "audit log")
    arguments = {"subject": name, "tail": search["tail"], "since": search.get("since")}
    shown = 0
    async with contextlib.aclosing(follow(session.caller, "audit", arguments)) as batches:
        async for entries in batches:
            for entry in entries:
                shown += 1
                if "note" in entry:
                    output.warn(entry["note"])
                elif as_json:
                    output.print_json(entry, one_line=True)
                else:
                    output.say(_as_line(entry))
    if not shown:
        output.note("The audit log has no such entry.")


def _as_line(entry: dict[str, Any]) -> str:
    moment = time.strftime("%Y-%m-%dT%H:%M:%S%z", time.localtime(entry["time"]))
    arguments = [f"{key}={json.dumps(value)}" for key, value in entry["arguments"].items()]
    failure = [f"failed: {entry['error']}"] if "error" in entry else []
    return " ".join([moment, entry["token"], entry["action"], *arguments, *failure])
