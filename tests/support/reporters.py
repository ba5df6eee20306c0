"""Targets that report whatever load they are told to."""

import os

import aiokt as kt


class Reporter:
    def __init__(self, load=None):
        if load is not None:
            kt.report(load=load)

    def report(self, *loads):
        for load in loads:
            kt.report(load=load)

    async def where(self):
        return kt.context().replica

    def crash(self):
        os._exit(3)


async def reporting_app(scope, receive, send):
    """Reports the number in its query."""
    if scope["type"] == "http":
        kt.report(load=float(scope["query_string"]))
        await send({"type": "http.response.start", "status": 204})
        await send({"type": "http.response.body"})
