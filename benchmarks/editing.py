"""From saving a file to the first new result, with `preload` and `keep_state`.

Run `python -m benchmarks.editing` with an interpreter that has torch and transformers.
"""

import argparse
import importlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import aiokt as kt
from benchmarks.cluster import scratch_installation

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
FUNCTION = """
{imports}

def answer():
    return 0  # edited
"""
CLASS = """
import os
{imports}

class Embedder:
    def __init__(self, source):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(source)
        self.model = transformers.AutoModel.from_pretrained(source).eval()
        self.mark = os.urandom(8).hex()

    def answer(self):
        with torch.no_grad():
            vectors = self.model(**self.tokenizer("an edit", return_tensors="pt")).last_hidden_state
        assert vectors.shape[-1] == 384
        return 0  # edited

    def look(self):
        with open("/proc/self/statm") as pages:
            return self.mark, int(pages.read().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20
"""
BOTH = ["torch", "transformers"]


@contextmanager
def project(name: str, source: str, libraries: list[str]) -> Iterator[tuple[Any, Callable[[int], object]]]:
    """Gives the module, and a function that saves it so that it answers with that number."""
    with tempfile.TemporaryDirectory(prefix="bench-") as root:
        text, file = source.format(imports=f"import {', '.join(libraries)}"), Path(root, f"{name}.py")
        Path(root, "requirements.txt").touch()
        file.write_text(text)
        sys.path.insert(0, root)
        try:
            yield (
                importlib.import_module(name),
                lambda n: file.write_text(text.replace("0  # edited", str(n))),
            )
        finally:
            sys.path.remove(root)


def edits(
    count: int, save: Callable[[int], object], answer: Callable[[], object], pause: float
) -> list[float]:
    seconds = []
    for _ in range(count):
        time.sleep(pause)
        save(number := time.time_ns())
        start = time.perf_counter()
        if answer() != number:
            raise RuntimeError("the old code answered")
        seconds.append(time.perf_counter() - start)
    return seconds


def import_seconds(libraries: list[str]) -> float:
    code = (
        f"import time; t = time.perf_counter(); import {','.join(libraries)}; print(time.perf_counter() - t)"
    )
    return min(float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(2))


def row(label: str, seconds: list[float], note: str = "") -> None:
    spread = f"{min(seconds):.2f} to {max(seconds):.2f}"
    print(f"| {label} | {statistics.median(seconds):.2f} ({spread}) | {note} |", flush=True)


def measure_preload(libraries: list[str], repeats: int) -> None:
    imports, name = import_seconds(libraries), "_".join(["edited", *libraries])
    with project(name, FUNCTION, libraries) as (module, save):
        remote, compute = kt.fn(module.answer, name=name), kt.Compute().serving(preload=libraries)
        remote.to(compute)
        for label, pause in ("", 1.5 * imports + 0.5), (", edits with no pause", 0.0):
            seconds = edits(repeats, save, lambda: remote.to(compute)(), pause)
            share = f"{statistics.median(seconds) / imports:.2f} of the imports' {imports:.2f} s"
            row(f"preload of {' and '.join(libraries)}{label}", seconds, share)
        remote.teardown()


def measure_keep_state(count: int, on_cluster: bool) -> None:
    hub = importlib.import_module("huggingface_hub")
    source, compute = (
        hub.snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"]),
        kt.Compute(),
    )
    if on_cluster:
        image = kt.Image().pip_install(BOTH).copy(source, "model", contents=True)
        source, compute = "model", kt.Compute(image=image)
    with project("edited_class", CLASS, BOTH) as (module, save):
        remote: Any = kt.cls(module.Embedder).to(compute, {"source": source}, stream_logs=False)

        def answer() -> object:
            return remote.to(compute, {"source": source}, keep_state=True).answer()

        mark, _ = remote.look()
        seconds = edits(3, save, answer, 0.0)
        _, before = remote.look()
        seconds += edits(count, save, answer, 0.0)
        last_mark, after = remote.look()
        if last_mark != mark:
            raise RuntimeError("the instance was not kept")
        row(f"keep_state, {MODEL}", seconds, f"{before:.0f} MiB, and {after:.0f} after {count} more edits")
        remote.teardown()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3, help="of each row with preload")
    parser.add_argument("--edits", type=int, default=100, help="with keep_state")
    parser.add_argument("--kubeconfig", type=Path, help="measure keep_state on this cluster")
    options = parser.parse_args()
    with ExitStack() as stack:
        if options.kubeconfig:
            os.environ.update(stack.enter_context(scratch_installation(options.kubeconfig)))
        else:
            stack.enter_context(kt.testing.gateway())
        print("| From a save to the new result | Seconds (range) | |\n|---|--:|---|")
        for libraries in (["torch"], BOTH) if options.repeats and not options.kubeconfig else ():
            measure_preload(libraries, options.repeats)
        measure_keep_state(options.edits, bool(options.kubeconfig))


if __name__ == "__main__":
    main()
