"""examples/web_backend, under uvicorn and with its real models."""

import asyncio
import importlib.util
import json
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.timeout(600),
    pytest.mark.skipif(
        not all(map(importlib.util.find_spec, ("fastapi", "torch", "transformers"))),
        reason="needs the libraries in examples/web_backend/requirements.txt",
    ),
]

UVICORN = [sys.executable, "-m", "uvicorn", "backend:app", "--no-access-log"]


@pytest.fixture
def url():
    with socket.create_server(("127.0.0.1", 0), backlog=256) as listener:
        address = f"http://127.0.0.1:{listener.getsockname()[1]}"
        server = subprocess.Popen(
            [*UVICORN, "--fd", str(listener.fileno())],
            cwd=Path(__file__).parents[2] / "examples" / "web_backend",
            pass_fds=[listener.fileno()],
        )
    with server:
        yield address
        server.terminate()


async def test_it_embeds_and_streams(url):
    async with httpx.AsyncClient(base_url=url, timeout=500, trust_env=False) as http:
        texts = ["A cat naps on the sofa.", "A kitten is asleep.", "Interest rates rose again."] * 10
        responses = await asyncio.gather(*(http.post("/embed", json={"text": text}) for text in texts))
        cat, kitten, rates, again, *_ = (response.raise_for_status().json() for response in responses)
        assert len(cat) == 384
        assert similarity(cat, again) == pytest.approx(1, abs=1e-4)
        assert similarity(cat, kitten) > similarity(cat, rates) + 0.3

        question = {"prompt": "What is the capital of France?", "max_tokens": 12}
        async with http.stream("POST", "/chat", json=question) as response:
            tokens = [
                json.loads(line.removeprefix("data: ")) async for line in response.aiter_lines() if line
            ]
        assert len(tokens) > 1
        assert "Paris" in "".join(tokens)


def similarity(one, other):
    return sum(x * y for x, y in zip(one, other, strict=True))
