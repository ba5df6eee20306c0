"""Embed a column of a Parquet file with all-MiniLM-L6-v2, as one batch.

    pip install -r requirements.txt
    python embed.py SOURCE.parquet COLUMN DESTINATION.parquet

Kill it at any point and run it again. The batch goes on meanwhile, so the second run sends only what the
first had not, and no row is embedded twice. `kt batches list` shows how far it has got.
"""

import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import aiokt as kt

MODEL = "Xenova/all-MiniLM-L6-v2"  # sentence-transformers' model, for ONNX
DIMENSIONS = 384
ROWS_PER_ITEM = 64
LIBRARIES = ["huggingface_hub", "numpy", "onnxruntime", "pyarrow", "tokenizers>=1"]


class Embedder:
    def __init__(self) -> None:
        import onnxruntime
        from huggingface_hub import hf_hub_download
        from tokenizers import Padding, Tokenizer, Truncation

        tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
        tokenizer.padding, tokenizer.truncation = Padding(), Truncation(256)
        self.tokenizer = tokenizer.compile()
        self.model = onnxruntime.InferenceSession(hf_hub_download(MODEL, "onnx/model.onnx"))

    def embed(self, texts: list[str]) -> np.ndarray:
        """Each text's vector is the mean of its tokens', at length 1."""
        encoded = self.tokenizer.encode_batch(texts)
        ids, mask = (
            np.array([each.ids for each in encoded]),
            np.array([each.attention_mask for each in encoded]),
        )
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        sums = (self.model.run(None, inputs)[0] * mask[..., None]).sum(axis=1)
        print(f"embedded {len(texts)} rows")
        return (sums / np.linalg.norm(sums, axis=1, keepdims=True)).astype(np.float32)


def chunks(source: Path, column: str) -> Iterator[list[str]]:
    for rows in pq.ParquetFile(source).iter_batches(ROWS_PER_ITEM, columns=[column]):
        yield [text or "" for text in rows[column].to_pylist()]


def main(source: Path, column: str, destination: Path) -> None:
    if column not in (columns := pq.read_schema(source).names):
        sys.exit(f"{source} has no column {column!r}; it has {', '.join(columns)}")
    image = kt.Image() if kt.config.backend == "local" else kt.Image().pip_install(LIBRARIES)
    compute = kt.Compute(cpus=1, image=image).serving(concurrency=1).autoscale(max_scale=2, target=100)
    embedder = kt.cls(Embedder).to(compute, if_changed=True)
    batch = embedder.embed.spawn_map(chunks(source, column), name=f"embed-{source.stem}-{column}", retries=2)
    progress = batch.progress()
    print(f"{progress.succeeded} of the {progress.total} items of {batch.name} are done", flush=True)

    schema = pa.schema({column: pa.string(), "embedding": pa.list_(pa.float32(), DIMENSIONS)})
    partial = destination.with_name(f"{destination.name}.partial")
    with pq.ParquetWriter(partial, schema) as writer:
        for texts, vectors in batch.results(with_inputs=True, progress=True):
            embeddings = pa.FixedSizeListArray.from_arrays(vectors.ravel(), DIMENSIONS)
            writer.write_table(pa.table([texts, embeddings], schema=schema))
    partial.replace(destination)


if __name__ == "__main__":
    if len(sys.argv) != 4 or not Path(sys.argv[1]).is_file():
        sys.exit(__doc__)
    main(Path(sys.argv[1]), sys.argv[2], Path(sys.argv[3]))
