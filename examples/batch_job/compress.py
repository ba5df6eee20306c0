"""Compress every file under a folder, with one job for each.

    python compress.py SOURCE DESTINATION

Kill it at any point and run it again. Jobs go on meanwhile, and each is named after its file's
contents, so the second run collects their results and repeats none.
"""

import asyncio
import hashlib
import lzma
import sys
from pathlib import Path

import aiokt as kt

FILES_AT_ONCE = 64


def compress(data: bytes) -> bytes:
    return lzma.compress(data)


def unfinished(source: Path, destination: Path) -> list[tuple[Path, Path]]:
    files = sorted(path for path in source.rglob("*") if path.is_file() and destination not in path.parents)
    pairs = [(path, destination / f"{path.relative_to(source)}.xz") for path in files]
    return [(path, target) for path, target in pairs if not target.exists()]


def save(target: Path, data: bytes) -> None:
    """All or nothing, so that a file which exists is a file which is done."""
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f"{target.name}.partial")
    partial.write_bytes(data)
    partial.replace(target)


async def main(source: Path, destination: Path) -> int:
    compute = kt.Compute(cpus=1).serving(concurrency=1).autoscale(min_scale=0, max_scale=2, target=1)
    remote = await kt.fn(compress).to_async(compute, if_changed=True)
    pending = iter(await asyncio.to_thread(unfinished, source, destination))
    failures = 0

    async def work() -> None:
        nonlocal failures
        for path, target in pending:
            try:
                data = await asyncio.to_thread(path.read_bytes)
                job_id = f"compress-{hashlib.sha256(data).hexdigest()}"
                job = await remote.options(job_id=job_id, retries=2).spawn(data)
                await asyncio.to_thread(save, target, await job.result())
                print(target, flush=True)
            except (OSError, kt.Error) as error:
                failures += 1
                print(f"{path}: {error}", file=sys.stderr)

    await asyncio.gather(*(work() for _ in range(FILES_AT_ONCE)))
    return 1 if failures else 0


if __name__ == "__main__":
    if len(sys.argv) != 3 or not Path(sys.argv[1]).is_dir():
        sys.exit(__doc__)
    sys.exit(asyncio.run(main(Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve())))
