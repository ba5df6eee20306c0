"""Targets for canaries, whose revisions tell themselves apart."""

import asyncio
import os

from support.ledger import Gated, Ledger


class Faulty(Ledger):
    async def work(self):
        if self.version == "bad":
            raise RuntimeError("this version is bad")
        if self.version == "slow":
            await asyncio.sleep(0.1)
        return self.version


class GatedOnRequest(Gated):
    async def __aenter__(self):
        if await self.book.take():
            await super().__aenter__()


async def site(scope, receive, send):
    if scope["type"] == "http":
        await send({"type": "http.response.start", "status": int(os.environ["STATUS"]), "headers": []})
        await send(
            {"type": "http.response.body", "body": b"a", "more_body": scope["path"].endswith("stream")}
        )
        if scope["path"].endswith("stream"):
            await send({"type": "http.response.body", "body": b"b"})
