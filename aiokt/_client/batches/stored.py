"""The client's side of one batch's operations. All are safe to repeat, so a gateway's end is only a delay."""

from typing import TYPE_CHECKING, Any

from aiokt._client.connection import repeating
from aiokt._client.connection.repeating import SessionSource
from aiokt._client.console.output import notice
from aiokt.wire.codecs import dataclass_codec
from aiokt.wire.schema.batches import BatchProgress

if TYPE_CHECKING:
    from aiokt._client.connection.session import ClientSession


async def ask(client: SessionSource, namespace: str, service: str, operation: str, **arguments: Any) -> Any:
    async def once(session: "ClientSession") -> Any:
        from aiokt.wire.calls.operations import operate

        return await operate(session.caller, f"batches.{operation}", {"name": service, **arguments})

    return await repeating.repeat(client, namespace, once, service=service, patient=True)


class RemoteBatch:
    def __init__(self, client: SessionSource, namespace: str, row: dict[str, Any]) -> None:
        self.name: str = row["name"]
        self.codec: str = row["codec"]
        self._client = client
        self._namespace = namespace
        self._service: str = row["service"]
        self._id: str = row["id"]
        self._trouble: str | None = None

    async def ask(self, operation: str, **arguments: Any) -> Any:
        return await ask(self._client, self._namespace, self._service, operation, id=self._id, **arguments)

    async def read_run(self, item: int) -> tuple[int, bytes]:
        first, data = await self.ask("inputs", item=item)
        return first, data

    def progress_in(self, answer: dict[str, Any], *, waiting: bool = False) -> BatchProgress:
        """Whoever is `waiting` is told when the batch is held up."""
        progress = dataclass_codec.load(BatchProgress, answer["progress"], strict=False)
        if waiting and progress.trouble not in (None, self._trouble) and not progress.has_ended:
            self._trouble = progress.trouble
            notice(f"the batch {self.name} waits: {progress.trouble}")
        return progress
