"""Copying a decoded value into the tensors and arrays that the user already has."""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

from aiokt.wire.codecs import arrays, classes, cuda

_DIFFERENCES_SHOWN = 5


def can_fill(dest: object) -> bool:
    """Whether `dest` is a tensor or an array, or holds one in its dicts, lists and tuples."""
    kind = type(dest)
    if classes.derives(kind, "torch", "Tensor") or classes.derives(kind, "numpy", "ndarray"):
        return True
    return any(map(can_fill, (_entries(dest) or {}).values()))


def fill_in_place(dest: Any, value: Any) -> None:
    """Make `dest` equal to `value`, or raise ValueError and leave it as it was.

    Its tensors and arrays keep their memory. Whatever else its dicts and lists hold is replaced.
    """
    if not can_fill(dest):
        raise TypeError(f"dest must be a tensor, an array, or a dict or list of them, not {_describe(dest)}")
    plan = _Copies()
    plan.add("dest", dest, value)
    if differences := plan.differences:
        if (more := len(differences) - _DIFFERENCES_SHOWN) > 0:
            differences[_DIFFERENCES_SHOWN:] = [f"and {more} more"]
        raise ValueError(f"dest does not fit the stored value, and is unchanged: {'; '.join(differences)}")
    for write in plan.writes:
        write()


class _Copies:
    def __init__(self) -> None:
        self.writes: list[Callable[[], object]] = []
        self.differences: list[str] = []

    def add(self, place: str, dest: Any, value: Any) -> None:
        ours, stored = _entries(dest), _entries(value)
        if (
            ours is not None
            and stored is not None
            and isinstance(dest, Mapping) == isinstance(value, Mapping)
        ):
            self._add_entries(place, dest, ours, stored)
        elif not _is_buffer(dest) or _describe(dest) != _describe(value):
            self.differences.append(f"{place} is {_describe(dest)}, but {_describe(value)} is stored")
        elif fault := _why_unwritable(dest):
            self.differences.append(f"{place} {fault}")
        elif arrays.is_array(type(dest)):
            self.writes.append(functools.partial(operator.setitem, dest, ..., value))
        else:
            self.writes.append(functools.partial(_copy_tensor, dest, value))

    def _add_entries(self, place: str, dest: Any, ours: Mapping[Any, Any], stored: Mapping[Any, Any]) -> None:
        for key, held in ours.items():
            inner = f"{place}[{key!r:.100}]"
            if key not in stored:
                self.differences.append(f"{inner} is not stored")
            elif can_fill(held) or can_fill(stored[key]):
                self.add(inner, held, stored[key])
            elif hasattr(dest, "__setitem__"):
                self.writes.append(functools.partial(operator.setitem, dest, key, stored[key]))
            elif held != stored[key]:
                self.differences.append(f"{inner} differs, and {_describe(dest)} cannot be changed")
        self.differences += [f"{place}[{key!r:.100}] is missing" for key in stored if key not in ours]


def _is_buffer(value: object) -> bool:
    """A subclass, such as a DTensor or a masked array, has rules of its own for what a copy means."""
    return arrays.is_tensor(type(value)) or arrays.is_array(type(value))


def _entries(value: object) -> Mapping[Any, Any] | None:
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    return value if isinstance(value, Mapping) else None


def _describe(value: Any) -> str:
    """All that two buffers must have in common."""
    if arrays.is_array(type(value)):
        return f"an array of {value.dtype} with shape {value.shape}"
    if not arrays.is_tensor(type(value)):
        return f"a {type(value).__name__}"
    if value.is_meta or not arrays.is_dense(value):
        return "a meta, sparse, quantized or nested tensor"
    return f"a tensor of {value.dtype} with shape {tuple(value.shape)}"


def _why_unwritable(dest: Any) -> str | None:
    if arrays.is_array(type(dest)):
        return None if dest.flags.writeable else "is read-only"
    if dest.is_meta or not arrays.is_dense(dest):
        return f"is {_describe(dest)}"
    if dest.numel() and any(n > 1 and not step for n, step in zip(dest.shape, dest.stride(), strict=True)):
        return "is expanded, so its items share memory"
    return None


def _copy_tensor(dest: Any, value: Any) -> None:
    import torch

    cuda.wait_for(dest)
    with torch.inference_mode():  # Unlike no_grad, it may also write to a tensor that was made in it.
        dest.copy_(value)
    cuda.wait_for(dest)
