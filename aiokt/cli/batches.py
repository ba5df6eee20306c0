"""`kt batches`: the maps that were spawned, and what came of them."""

import asyncio
import contextlib
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from aiokt._text import decode_text
from aiokt.cli import output
from aiokt.cli.call import Target, arguments_of, callable_named
from aiokt.cli.lookup import client
from aiokt.cli.options import Json, Namespace, OptionalService, Yes, add_command, add_group
from aiokt.wire.errors import JobNotFound

if TYPE_CHECKING:
    from aiokt._client.batches.handle import Batch
    from aiokt.wire.schema.batches import BatchProgress

Name = Annotated[str, typer.Argument(metavar="BATCH", help="The batch's name.")]
_COUNTS = ("total", "queued", "running", "succeeded", "failed", "cancelled")


def register(app: typer.Typer) -> None:
    group = add_group(app, "batches", "Look after spawned maps.", "kt batches list")
    add_command(group, "spawn", spawn, "kt batches spawn model.embed texts.jsonl --name embed-march")
    add_command(group, "list", list_batches, "kt batches list", "kt batches list embed --json")
    add_command(group, "status", status, "kt batches status embed-march --wait")
    add_command(group, "results", results, "kt batches results embed-march --json")
    add_command(group, "retry", retry, "kt batches retry embed-march")
    add_command(group, "cancel", cancel, "kt batches cancel embed-march")
    add_command(group, "delete", delete, "kt batches delete embed-march")


async def spawn(
    target: Target,
    file: Annotated[Path, typer.Argument(help="An input a line: JSON, or else text. - is standard input.")],
    name: Annotated[str | None, typer.Option(help="With the same name and inputs, it carries on.")] = None,
    retries: Annotated[int, typer.Option(min=0, help="For each item.")] = 0,
    priority: Annotated[int, typer.Option(help="Higher goes first.")] = 0,
    run_timeout: Annotated[float | None, typer.Option(metavar="SECONDS", help="For each attempt.")] = None,
    serialization: Annotated[str, typer.Option(help="msgpack also carries bytes, sets and NaN.")] = "json",
    namespace: Namespace = None,
) -> None:
    """Make a batch with an item for each line of a file, and print its name."""
    read = sys.stdin.buffer.read if str(file) == "-" else file.expanduser().read_bytes
    lines = decode_text(await asyncio.to_thread(read)).split("\n")
    inputs, _ = arguments_of([line for line in lines if line.strip()], "[]", "{}")
    remote = (await callable_named(target)).options(
        retries=retries, priority=priority, run_timeout=run_timeout, serialization=serialization
    )
    output.say((await remote.spawn_map(inputs, name=name)).name)


async def list_batches(
    name: OptionalService = None,
    limit: Annotated[int, typer.Option(min=1, help="Show at most this many.")] = 100,
    namespace: Namespace = None,
    as_json: Json = False,
) -> None:
    """List batches, the newest first."""
    rows = []
    for batch in await client().batches(name, limit=limit):
        with contextlib.suppress(JobNotFound):  # it was deleted meanwhile
            rows.append(_fields(batch, await batch.progress()))
    if as_json:
        output.print_json(rows)
        return
    columns = ("name", "service", "state", *_COUNTS)
    output.print_table(
        (*columns, "size", "age"),
        [(*map(row.get, columns), output.size(row["size"]), output.age(row["created"])) for row in rows],
    )
    for row in rows:
        if row["trouble"]:
            output.note(f"{row['name']}: {row['trouble']}")


async def status(
    batch_name: Name,
    wait: Annotated[
        bool, typer.Option("--wait", help="First wait for its end, and exit with 1 unless all succeeded.")
    ] = False,
    namespace: Namespace = None,
    as_json: Json = False,
) -> None:
    """Show how many of a batch's items are in each state."""
    batch = await client().batch(batch_name)
    progress = await (batch.wait() if wait else batch.progress())
    fields = _fields(batch, progress)
    if as_json:
        output.print_json(fields)
    else:
        shown = fields | {"created": f"{output.age(batch.created)} ago", "size": output.size(progress.size)}
        output.print_fields({name: value for name, value in shown.items() if value not in (None, "")})
    if wait and progress.state != "succeeded":
        raise typer.Exit(1)


async def results(
    batch_name: Name,
    ordered: Annotated[bool, typer.Option(help="In the order of the inputs, or as they end.")] = True,
    failed: Annotated[bool, typer.Option("--failed", help="Only the items that did not succeed.")] = False,
    namespace: Namespace = None,
    as_json: Json = False,
) -> None:
    """Print each input with its result or its error, until the batch ends.

    Exits with 1 unless all succeeded.
    """
    batch, has_failures = await client().batch(batch_name), False
    async for given, result in batch.results(ordered=ordered, with_inputs=True, return_exceptions=True):
        error = f"{type(result).__name__}: {result}" if isinstance(result, Exception) else None
        has_failures |= error is not None
        if failed and error is None:
            continue
        if as_json:
            outcome = {"result": result} if error is None else {"error": error}
            output.print_result({"input": given, **outcome}, as_json, one_line=True)
        else:
            output.say(f"{given!r}  {error or repr(result)}")
    if has_failures:
        raise typer.Exit(1)


async def retry(batch_name: Name, namespace: Namespace = None) -> None:
    """Queue again the items that failed or were cancelled."""
    batch = await client().batch(batch_name)
    before = await batch.progress()
    await batch.retry_failed()
    output.say(f"Queued {output.count(before.failed + before.cancelled, 'item')} of {batch_name} again")


async def cancel(batch_name: Name, namespace: Namespace = None) -> None:
    """Cancel the items that have not ended."""
    batch = await client().batch(batch_name)
    await batch.cancel()
    output.say(f"Cancelled {output.count((await batch.progress()).cancelled, 'item')} of {batch_name}")


def delete(batch_name: Name, yes: Yes = False, namespace: Namespace = None) -> None:
    """Cancel a batch, and remove its inputs and results."""
    from aiokt._blocking import run

    batch = run(client().batch(batch_name))
    output.confirm(f"Delete the batch {batch_name} and its results?", yes)
    run(batch.delete())
    output.say(f"Deleted the batch {batch_name}")


def _fields(batch: "Batch[Any, Any]", progress: "BatchProgress") -> dict[str, Any]:
    return {name: getattr(batch, name) for name in ("name", "service", "method", "created")} | vars(progress)
