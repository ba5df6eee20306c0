"""`spawn_map`: sending a batch its inputs, or checking them against those that it has.

The gateway takes a run only if it is the very next. So any number of senders may be at work on one batch,
and each run is stored once.
"""

import asyncio
import contextlib
import reprlib
import uuid
from collections import deque
from typing import Any, NoReturn

from aiokt._client.batches.comparing import is_same_input
from aiokt._client.batches.handle import Batch
from aiokt._client.batches.stored import RemoteBatch, ask
from aiokt._client.calls.plan import CallPlan
from aiokt._client.data.arguments import encode_noting_refs
from aiokt._client.map.inputs import Ask, Inputs, Row
from aiokt.wire.calls.batch_inputs import StoredInputs
from aiokt.wire.codecs import dataclass_codec, decode_call, failures, plain
from aiokt.wire.errors import JobCancelled, LimitExceeded, RateLimited, SerializationError
from aiokt.wire.schema.batches import (
    ITEM_LIMIT,
    RUN_BYTES,
    RUN_ITEMS,
    VALUE_LIMIT,
    BatchSettings,
    check_batch_name,
)

_ROWS_AT_A_TIME = 500
_SHORTEST_WAIT = 0.5  # for an API key's allowance, so that a run is not sent again for every item
_REFUSED = {
    "timeout": "a batch has no timeout; run_timeout limits each attempt",
    "request_id": "each item has a request id of its own: the batch's name, a dash and its index",
    "replica": "a batch may outlast any worker, so it cannot have a replica or be part of a session",
    "by_ref": "a batch stores its results itself; kt.put a large one in the target, and return its key",
    "pdb": "a batch has no terminal for pdb=True",
}


async def spawn_map(
    plan: CallPlan, inputs: Inputs, name: str | None, *, awaitable: bool, ask_caller: Ask | None = None
) -> Batch[Any, Any]:
    info, options = plan.info, plan.options
    check_batch_name(name := uuid.uuid4().hex if name is None else name)
    for option, why in _REFUSED.items():
        if getattr(options, option) is not None and getattr(options, option) is not False:
            raise ValueError(why)
    if (inputs.total or 0) > ITEM_LIMIT:
        raise LimitExceeded(f"a batch holds at most {ITEM_LIMIT:,} items; put several inputs in each")
    settings = BatchSettings(
        options={name: value for name, value in plan.attended.items() if name not in ("logs", "terminal")},
        retries=options.retries,
        retry_on=tuple(map(failures.kind_name, options.retry_on)),
        backoff=options.backoff or (),
    )
    row = await ask(
        *(plan.client, info.namespace, info.name, "open"),
        batch=name,
        method=plan.method,
        settings=dataclass_codec.dump(settings),
    )
    await _Sender(RemoteBatch(plan.client, info.namespace, row), row).send(inputs, ask_caller)
    return Batch(plan.client, info.namespace, row, awaitable, plan.codec == "pickle")


def encode_input(row: Row, codec: str) -> tuple[bytes, list[str]]:
    """With the ids of its refs."""
    arguments, refs = encode_noting_refs(row, {}, codec, inline=True)
    assert isinstance(arguments, bytes)
    if len(arguments) > VALUE_LIMIT:
        raise LimitExceeded(
            f"an item's arguments may hold at most {VALUE_LIMIT >> 20} MiB, "
            f"not {len(arguments) / 2**20:.1f}; pass a kt.ref in place of what is large"
        )
    return arguments, refs


class _Sender:
    """It reads on while a run is being stored, and the next run is whatever has been read by then."""

    def __init__(self, batch: RemoteBatch, row: dict[str, Any]) -> None:
        self._batch = batch
        self._stored = StoredInputs(batch.read_run)
        self._row = row  # as last heard
        self._sent = 0
        self._unsent: deque[bytes] = deque()
        self._unsent_bytes = 0
        self._unkept: set[str] = set()  # the refs in what has been read since the last run was sent
        self._news = asyncio.Event()
        self._room = asyncio.Event()

    async def send(self, inputs: Inputs, ask_caller: Ask | None) -> None:
        # Not in a cancel scope, which would also cancel what the user's generator awaits as it cleans up.
        reader = asyncio.create_task(self._read(inputs, ask_caller), name="aiokt spawn_map")
        reader.add_done_callback(lambda _: self._news.set())
        try:
            while self._unsent or not reader.done():
                if self._unsent:
                    await self._store(self._take_run(), last=False)
                else:
                    self._news.clear()
                    await self._news.wait()
            reader.result()
        finally:
            if not reader.cancel() and not reader.cancelled():
                reader.exception()  # another error may have come first
        await self._store([], last=True)

    async def _read(self, inputs: Inputs, ask_caller: Ask | None) -> None:
        count = 0
        while rows := await inputs.read(_ROWS_AT_A_TIME, ask_caller):
            for row in rows:
                while len(self._unsent) >= 2 * RUN_ITEMS or self._unsent_bytes >= 2 * RUN_BYTES:
                    self._room.clear()
                    await self._room.wait()
                try:
                    arguments, refs = encode_input(row, self._batch.codec)
                except (SerializationError, LimitExceeded) as error:
                    error.add_note(f"This was input {count} of the batch {self._batch.name}")
                    raise
                count += 1
                self._unkept.update(refs)
                self._unsent.append(arguments)
                self._unsent_bytes += len(arguments)
                self._news.set()

    def _take_run(self) -> list[bytes]:
        run, size = list[bytes](), 0
        while self._unsent and len(run) < RUN_ITEMS and size < RUN_BYTES:
            run.append(self._unsent.popleft())
            size += len(run[-1])
        self._unsent_bytes -= size
        self._room.set()
        return run

    async def _store(self, run: list[bytes], *, last: bool) -> None:
        while True:
            known = min(self._row["total"] - self._sent, len(run))
            for arguments in run[:known]:
                await self._check(arguments)
                self._sent += 1
            if not (run := run[known:]) and not last:
                return
            if self._is_complete(run):
                return
            refs, self._unkept = list(self._unkept), set()
            try:
                self._row = await self._batch.ask(
                    "add", first=self._sent, run=plain.pack(run), last=last, refs=refs
                )
            except RateLimited as refusal:
                self._unkept.update(refs)
                await asyncio.sleep(max(refusal.retry_after, _SHORTEST_WAIT))
                continue
            if self._row["taken"]:
                self._sent += len(run)
                return

    def _is_complete(self, more: list[bytes]) -> bool:
        """Raises unless the batch can take `more`, or can end here if there is none."""
        total = self._row["total"]
        if total > self._sent:
            self._refuse(f"there are only {self._sent:,} now, and it has {total:,}")
        if self._row["sealed"] and more:
            self._refuse(f"it has only {total:,}, and input {total} is {self._shown(more[0])} now")
        if self._row["stopped"] and not self._row["sealed"]:
            raise JobCancelled(
                f"the batch {self._batch.name} was stopped ({self._row['stopped']}) before it had all its "
                "inputs. To go on with it, call its retry_failed() and run this again; or else delete it"
            )
        return bool(self._row["sealed"])

    async def _check(self, arguments: bytes) -> None:
        if (stored := await self._stored.at(self._sent)) == arguments:
            return
        with contextlib.suppress(SerializationError):  # then it was of a class that has changed since
            (old, _), (new, _) = (decode_call(each, self._batch.codec) for each in (stored, arguments))
            if len(old) == len(new) and all(map(is_same_input, old, new)):
                return
        self._refuse(f"input {self._sent} was {self._shown(stored)}, and is {self._shown(arguments)} now")

    def _shown(self, arguments: bytes) -> str:
        try:
            return ", ".join(map(reprlib.repr, decode_call(arguments, self._batch.codec)[0]))
        except SerializationError as error:
            return f"a value that cannot be read here ({error})"

    def _refuse(self, difference: str) -> NoReturn:
        raise ValueError(
            f"the batch {self._batch.name} was given other inputs: {difference}. Give the same ones in the "
            f"same order, choose another name, or delete it with `kt batches delete`"
        )
