"""Finding the code that a target needs, as blobs to send. All of it blocks, so callers use a thread."""

from aiokt._code.interpreter import host
from aiokt._code.packages import Package, package, package_command, package_path, package_pool

__all__ = ["Package", "host", "package", "package_command", "package_path", "package_pool"]
