"""What `@kt.batched` gains on a real model. Run `python -m benchmarks.batching`.

It needs examples/web_backend/requirements.txt. The texts are the sentences of this project's docs.
"""

import argparse
import asyncio
import itertools
import re
import statistics
import time
from pathlib import Path

import aiokt as kt
from examples.web_backend.models import Embedder


class Variants(Embedder):
    """Without batches, calls either overlap in threads or take turns."""

    def threaded(self, text: str) -> list[float]:
        return self._vectors([text])[0]

    @kt.batched(max_size=1)
    def serial(self, texts: list[str]) -> list[list[float]]:
        return self._vectors(texts)


METHODS = {"unbatched, in threads": "threaded", "unbatched, one at a time": "serial", "batched": "embed"}


def sentences(count: int) -> list[str]:
    pages = sorted((Path(__file__).parents[1] / "docs").glob("*.md"))
    prose = " ".join(" ".join(page.read_text(encoding="utf-8").split()) for page in pages)
    return list(itertools.islice(itertools.cycle(re.findall(r"[A-Z][\w ,']{20,120}\.", prose)), count))


async def measure(texts: list[str], callers: int, repeats: int) -> dict[str, list[float]]:
    rates: dict[str, list[float]] = {label: [] for label in METHODS}
    async with kt.testing.gateway(), kt.cls(Variants).ephemeral(kt.Compute(), stream_logs=False) as model:
        for name in METHODS.values():
            await model.method(name).map(texts[:callers], concurrency=callers)
        for _ in range(repeats):
            for label, name in METHODS.items():
                start = time.perf_counter()
                await model.method(name).map(texts, concurrency=callers)
                rates[label].append(len(texts) / (time.perf_counter() - start))
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--texts", type=int, default=1000)
    parser.add_argument("--callers", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    rates = asyncio.run(measure(sentences(options.texts), options.callers, options.repeats))
    medians = {label: statistics.median(runs) for label, runs in rates.items()}
    best_unbatched = max(rate for label, rate in medians.items() if label != "batched")
    print("| all-MiniLM-L6-v2 | Texts per second (range) | Over the best unbatched |\n|---|--:|--:|")
    for label, rate in medians.items():
        spread = f"{min(rates[label]):.0f} to {max(rates[label]):.0f}"
        print(f"| {label} | {rate:.0f} ({spread}) | {rate / best_unbatched:.2f}x |")


if __name__ == "__main__":
    main()
