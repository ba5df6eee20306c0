"""Streams over the HTTP API, which the dashboard opens and leaves all the time."""

import asyncio

import pytest
from starlette.requests import Request

from aiokt_gateway.routes import api

pytestmark = pytest.mark.anyio


async def test_a_stream_with_nothing_to_say_ends_when_its_caller_leaves():
    async def quiet():
        try:
            yield await asyncio.Future()
        finally:
            ended.append(True)

    async def receive():
        return {"type": "http.disconnect"}

    ended = []
    assert await api._first(quiet(), Request({"type": "http"}, receive)) == []
    assert ended == [True]
