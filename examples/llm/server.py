"""A language model behind OpenAI's chat API, on a route and for the holders of a key.

    pip install -r requirements.txt
    python server.py
    export OPENAI_BASE_URL=...  # as that printed it
    export OPENAI_API_KEY=$(kt token create shop --scope call --service llm --rate-limit 5/s)
    python chat.py "What is the capital of France?"

On a cluster, give a host that `kt install --host` has granted: `python server.py api.example.com`.
"""

import asyncio
import json
import sys
import time
import uuid
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, Response, StreamingResponse
from model import CONTEXT, NAME, LanguageModel, Reply
from pydantic import BaseModel, Field

import aiokt as kt


class Message(BaseModel):
    role: Literal["system", "user", "assistant"]
    content: Annotated[str, Field(max_length=20_000)]


class Chat(BaseModel, extra="forbid"):  # an option that would be ignored is refused
    model: str
    messages: Annotated[list[Message], Field(min_length=1, max_length=100)]
    stream: bool = False
    temperature: Annotated[float, Field(ge=0, le=2)] = 1
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    max_tokens: Annotated[int, Field(ge=1)] = 256  # its former name


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[dict]:
    yield {"model": await asyncio.to_thread(LanguageModel)}


app = FastAPI(lifespan=lifespan)


def refusal(status: int, message: str) -> Response:
    return JSONResponse({"error": {"message": message, "type": "invalid_request_error"}}, status)


@app.exception_handler(RequestValidationError)
async def invalid(request: Request, error: RequestValidationError) -> Response:
    return refusal(400, "; ".join(f"{each['loc'][-1]}: {each['msg']}" for each in error.errors()))


@app.get("/models")
async def models() -> dict:
    return {"object": "list", "data": [{"id": NAME, "object": "model", "created": 0, "owned_by": "aiokt"}]}


@app.post("/chat/completions")
async def complete(request: Request, chat: Chat) -> Response:
    if chat.model != NAME:
        return refusal(404, f"the only model here is {NAME}")
    model: LanguageModel = request.state.model
    prompt = await asyncio.to_thread(model.encode, [each.model_dump() for each in chat.messages])
    reply = Reply(prompt, chat.max_completion_tokens or chat.max_tokens, chat.temperature)
    if len(prompt) + reply.limit > CONTEXT:
        return refusal(400, f"{len(prompt)} tokens and a reply of {reply.limit} exceed {CONTEXT}")
    head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": NAME}
    if chat.stream:
        return StreamingResponse(events(head, model, reply), media_type="text/event-stream")
    message = {"role": "assistant", "content": "".join([text async for text in model.write(reply)])}
    choice = {"index": 0, "message": message, "finish_reason": reply.finish_reason}
    usage = {"prompt_tokens": len(prompt), "completion_tokens": reply.length}
    usage["total_tokens"] = sum(usage.values())
    return JSONResponse({**head, "object": "chat.completion", "choices": [choice], "usage": usage})


async def events(head: dict[str, Any], model: LanguageModel, reply: Reply) -> AsyncIterator[str]:
    def event(finish_reason: str | None = None, **delta: str) -> str:
        choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
        return f"data: {json.dumps({**head, 'object': 'chat.completion.chunk', 'choices': [choice]})}\n\n"

    yield event(role="assistant", content="")
    async with aclosing(model.write(reply)) as texts:
        async for text in texts:
            yield event(content=text)
    yield event(reply.finish_reason)
    yield "data: [DONE]\n\n"


def deploy(host: str = "localhost") -> None:
    is_local = kt.config.backend == "local"
    image = kt.Image() if is_local else kt.Image().pip_install(["fastapi", "torch", "transformers>=5.27"])
    compute = (
        kt.Compute(cpus=1, memory="2Gi", image=image)
        .serving(routes=[f"{host}/v1"], balance="reported", concurrency=16, max_queued=64)
        .autoscale(metric="reported", target=1000, max_scale=4)
    )
    service = kt.asgi(app, name="llm").to(compute)
    origin = f"http://{host}:{urlsplit(service.endpoint()).port}" if is_local else f"https://{host}"
    print(f"export OPENAI_BASE_URL={origin}/v1")


if __name__ == "__main__":
    deploy(*sys.argv[1:2])
