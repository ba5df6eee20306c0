"""A local gateway whose pods are those of `stand_in_pods`, at the socket $STAND_IN_PODS."""

import asyncio
import json
import os
import secrets
import sys
from dataclasses import asdict, replace

from aiokt.wire.host.home import POD_RECORD, write_document
from aiokt_gateway import __main__ as gateway
from aiokt_gateway.backends.local import backend
from aiokt_gateway.backends.local.pods import LocalPod


async def _order(name: str, credential: str | None) -> bytes:
    reader, writer = await asyncio.open_unix_connection(os.environ["STAND_IN_PODS"])
    writer.write(json.dumps([name, credential]).encode() + b"\n")
    answer = await reader.read()
    writer.close()
    return answer


class _OrderedPod(LocalPod):
    def adopt(self) -> None:
        self._running = True

    async def _run_once(self) -> None:
        if not self._running:
            port = int(await _order(self.record.name, self.record.credential))
            self.record, self._running = (
                replace(self.record, port=port, incarnation=secrets.token_hex(8)),
                True,
            )
            self.directory.mkdir(parents=True)
            write_document(self.directory / POD_RECORD, asdict(self.record), durable=False)
            self._report(self.info)
        await self._deleted.wait()
        await _order(self.record.name, None)
        self._running = False


if __name__ == "__main__":
    backend.LocalPod = _OrderedPod
    gateway.main(sys.argv[1:])
