"""A FastAPI app for the tests behind a proxy."""

import asyncio

from fastapi import FastAPI, Request, WebSocket
from fastapi.responses import StreamingResponse

site = FastAPI()
released = asyncio.Event()


@site.get("/who/")
def who(request: Request):
    return {"url": str(request.url), "client": request.client.host}


@site.get("/events")
def events():
    async def pieces():
        yield "data: first\n\n"
        await released.wait()
        yield "data: last\n\n"

    return StreamingResponse(pieces(), media_type="text/event-stream")


@site.post("/release")
async def release():
    released.set()


@site.websocket("/chat")
async def chat(socket: WebSocket):
    await socket.accept()
    await socket.send_text(str(socket.url))
    await socket.close()
