"""Decorators for code inside a service. They need only the standard library, and work anywhere."""

from aiokt._serving.batching import batched
from aiokt._serving.multiplexing import multiplexed

__all__ = ["batched", "multiplexed"]
