"""A small language model that writes several replies at once, and says how much it has left to write."""

import asyncio
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import aiokt as kt

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT = 2048  # tokens, of the prompt and the reply together


@dataclass
class Reply:
    prompt: list[int]
    limit: int
    temperature: float
    length: int = 0
    finish_reason: str = "length"


class LanguageModel:
    def __init__(self) -> None:
        from transformers import AutoModelForCausalLM, AutoTokenizer

        self.tokenizer = AutoTokenizer.from_pretrained(NAME)
        self.network = AutoModelForCausalLM.from_pretrained(NAME).float().requires_grad_(False)
        self.thread = ThreadPoolExecutor(1)  # so replies take turns, a token each
        self.owed = 0
        self.owe(0)

    def owe(self, tokens: int) -> None:
        """One reply may be a hundred times as long as another, so tokens measure load better than calls."""
        self.owed += tokens
        kt.report(load=self.owed)

    def encode(self, messages: list[dict[str, str]]) -> list[int]:
        encoded = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)
        return encoded["input_ids"]

    async def write(self, reply: Reply) -> AsyncIterator[str]:
        """Closing this stops the work."""
        loop = asyncio.get_running_loop()
        tokens, cache, pending = reply.prompt, None, []
        self.owe(reply.limit)
        try:
            while reply.length < reply.limit:
                token, cache = await loop.run_in_executor(
                    self.thread, self.next_token, tokens, cache, reply.temperature
                )
                if token == self.tokenizer.eos_token_id:
                    reply.finish_reason = "stop"
                    return
                reply.length += 1
                self.owe(-1)
                tokens = [token]
                pending.append(token)
                text = self.tokenizer.decode(pending)
                if not text.endswith("\N{REPLACEMENT CHARACTER}"):  # a character may take several tokens
                    pending = []
                    yield text
        finally:
            self.owe(reply.length - reply.limit)

    def next_token(self, tokens: list[int], cache: Any, temperature: float) -> tuple[int, Any]:
        import torch

        output = self.network(torch.tensor([tokens]), cache=cache, use_cache=True, logits_to_keep=1)
        logits = output.logits[0, -1]
        token = logits.argmax() if temperature < 1e-3 else (logits / temperature).softmax(0).multinomial(1)
        return int(token), output.cache
