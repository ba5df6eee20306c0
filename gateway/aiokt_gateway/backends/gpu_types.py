"""Matching the GPU type that a user asks for with the model that a machine reports."""

import re


def is_gpu_type(wanted: str, model: str) -> bool:
    """Whether `model`, as a node or a driver gives it, has every word of `wanted`: an
    "NVIDIA-A100-SXM4-40GB" is an "A100" and an "a100-40gb", and an "NVIDIA-L40" is no "L4"."""
    words = _words(wanted)
    return bool(words) and (words - {"nvidia", "tesla"} or words) <= _words(model)


def _words(name: str) -> set[str]:
    return set(re.findall(r"[a-z0-9]+", name.lower()))
