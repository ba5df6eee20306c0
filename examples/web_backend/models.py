"""Two models, as plain classes. Nothing here needs a gateway, so they can be tested as they are."""

from collections.abc import Iterator

import aiokt as kt


class Embedder:
    def __init__(self, name: str = "sentence-transformers/all-MiniLM-L6-v2"):
        from transformers import AutoModel, AutoTokenizer

        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.model = AutoModel.from_pretrained(name).requires_grad_(False)

    @kt.batched(max_size=32, max_wait=0.005)
    def embed(self, texts: list[str]) -> list[list[float]]:
        """Each caller passes one text, and gets one unit vector."""
        return self._vectors(texts)

    def _vectors(self, texts: list[str]) -> list[list[float]]:
        inputs = self.tokenizer(texts, padding=True, truncation=True, max_length=256, return_tensors="pt")
        tokens = self.model(**inputs).last_hidden_state
        sums = (tokens * inputs["attention_mask"].unsqueeze(-1)).sum(dim=1)
        return (sums / sums.norm(dim=1, keepdim=True)).tolist()


class Writer:
    def __init__(self, name: str = "HuggingFaceTB/SmolLM2-135M-Instruct"):
        from transformers import AutoModelForCausalLM, AutoTokenizer

        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.model = AutoModelForCausalLM.from_pretrained(name).float().requires_grad_(False)

    def write(self, prompt: str, max_tokens: int = 64) -> Iterator[str]:
        """Yield the reply as it is made. Closing the stream stops the work."""
        chat = [{"role": "user", "content": prompt}]
        step = self.tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_dict=True, return_tensors="pt"
        )["input_ids"]
        cache, pending = None, []
        for _ in range(max_tokens):
            output = self.model(input_ids=step, past_key_values=cache, use_cache=True)
            cache, step = output.past_key_values, output.logits[:, -1:].argmax(dim=-1)
            if step.item() == self.tokenizer.eos_token_id:
                return
            pending.append(step.item())
            text = self.tokenizer.decode(pending)
            if not text.endswith("\N{REPLACEMENT CHARACTER}"):  # a character may take several tokens
                pending = []
                yield text
