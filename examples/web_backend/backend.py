"""A FastAPI backend over two model services. Run `uvicorn backend:app` in this folder, and then:

curl localhost:8000/embed -H 'Content-Type: application/json' -d '{"text": "A cat naps."}'
curl -N localhost:8000/chat -H 'Content-Type: application/json' -d '{"prompt": "Name three rivers."}'
"""

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated

from fastapi import Body, Depends, FastAPI, Request
from fastapi.responses import JSONResponse, StreamingResponse
from models import Embedder, Writer

import aiokt as kt


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[dict]:
    """Each handle is made once, and serves every request."""
    image = kt.Image().pip_install(["torch", "transformers"]) if kt.config.backend == "kubernetes" else None
    for_embedder = kt.Compute(cpus=1, memory="2Gi", image=image).serving(max_queued=4096)
    for_writer = kt.Compute(cpus=1, memory="2Gi", image=image).serving(concurrency=2, max_queued=16)
    async with (
        kt.cls(Embedder).ephemeral(for_embedder) as embedder,
        kt.cls(Writer).ephemeral(for_writer) as writer,
    ):
        yield {"embedder": embedder, "writer": writer}


app = FastAPI(lifespan=lifespan)


@app.exception_handler(kt.Error)
async def unavailable(request: Request, error: kt.Error) -> JSONResponse:
    return JSONResponse({"detail": str(error)}, error.status_code)


@app.post("/embed")
async def embed(request: Request, text: Annotated[str, Body(embed=True)]) -> list[float]:
    return await request.state.embedder.embed.options(timeout=30)(text)


async def reply(
    request: Request,
    prompt: Annotated[str, Body(max_length=4000)],
    max_tokens: Annotated[int, Body(ge=1, le=512)] = 64,
) -> AsyncIterator[AsyncIterator[str]]:
    # Entered before the response starts, so a full queue is a 503. Left when the client goes away.
    async with request.state.writer.write(prompt, max_tokens) as tokens:
        yield tokens


@app.post("/chat")
async def chat(tokens: Annotated[AsyncIterator[str], Depends(reply)]) -> StreamingResponse:
    events = (f"data: {json.dumps(token)}\n\n" async for token in tokens)
    return StreamingResponse(events, media_type="text/event-stream")
