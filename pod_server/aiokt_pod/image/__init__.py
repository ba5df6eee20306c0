"""Running an image's steps in a pod, or for a local service, without touching what is already there."""

from collections.abc import Callable
from pathlib import Path

from aiokt.wire.errors import StartupError
from aiokt.wire.schema.spec import ImageSpec
from aiokt.wire.storage.blobs import BlobStore
from aiokt_pod.image.steps import Builder, Built

__all__ = ["Built", "build"]


async def build(
    image: ImageSpec,
    *,
    python: str,
    env: dict[str, str],
    local: bool,
    blobs: BlobStore,
    cache: Path,
    output: Callable[[str], None],
    spare_pip: Path | None = None,
) -> Built:
    """Run the steps that `cache` lacks, giving `output` each line that they write."""
    builder = Builder(image, python, env, local, blobs, cache, output, spare_pip)
    try:
        return await builder.run()
    except OSError as error:
        raise StartupError(f"the image could not be set up: {error}") from error
