"""examples/llm, with its real model and OpenAI's own client."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

import aiokt as kt
from support.command import KT
from support.faults.waiting import status_when

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.timeout(600),
    pytest.mark.skipif(
        not all(map(importlib.util.find_spec, ("fastapi", "openai", "torch", "transformers"))),
        reason="needs the libraries in examples/llm/requirements.txt",
    ),
]

EXAMPLE = Path(__file__).parents[2] / "examples" / "llm"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the capital of France?"


def python(*arguments, **environment):
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=EXAMPLE,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def new_key(name, *limits):
    return python(KT, "token", "create", name, "--scope", "call", *limits)


@pytest.fixture(scope="module")
def url():
    with kt.testing.gateway():
        yield python("server.py").rpartition("OPENAI_BASE_URL=")[2]


@pytest.fixture(scope="module")
def key(url):
    return new_key("shop", "--service", "llm")


@pytest.fixture
def openai():
    return importlib.import_module("openai")


@pytest.fixture
async def client(openai, url, key):
    async with openai.AsyncOpenAI(base_url=url, api_key=key, max_retries=0) as client:
        yield client


def ask(client, question=QUESTION, **options):
    messages = [{"role": "user", "content": question}]
    return client.chat.completions.create(model=MODEL, messages=messages, temperature=0, **options)


def test_the_script_gets_its_answer(url, key):
    assert "Paris" in python("chat.py", QUESTION, OPENAI_BASE_URL=url, OPENAI_API_KEY=key)


async def test_a_stream_adds_up_to_the_whole_reply(client):
    whole = await ask(client, max_completion_tokens=5)
    chunks = [chunk.choices[0] async for chunk in await ask(client, max_completion_tokens=5, stream=True)]
    texts = [chunk.delta.content for chunk in chunks if chunk.delta.content]
    assert len(texts) == whole.usage.completion_tokens == 5
    assert "".join(texts) == whole.choices[0].message.content
    assert chunks[-1].finish_reason == whole.choices[0].finish_reason == "length"


async def test_the_load_is_reported_until_the_client_leaves(client):
    async with await ask(
        client, "Write a very long story about a fox.", max_tokens=900, stream=True
    ) as chunks:
        await anext(chunks)
        await status_when("llm", lambda status: 0 < (status.replicas[0].load or 0) < 900)
    await status_when("llm", lambda status: status.replicas[0].load == 0)


async def test_refusals_are_the_clients_own_errors(openai, client):
    with pytest.raises(openai.BadRequestError, match="stop: Extra inputs"):
        await ask(client, stop=["."])
    with pytest.raises(openai.BadRequestError, match="exceed 2048"):
        await ask(client, max_tokens=2048)
    with pytest.raises(openai.AuthenticationError):
        await ask(client.with_options(api_key="wrong"))
    limited = client.with_options(api_key=new_key("trial", "--service", "llm", "--rate-limit", "1/h"))
    await limited.models.list()
    with pytest.raises(openai.RateLimitError):
        await limited.models.list()
