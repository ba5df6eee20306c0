"""CUDA tensors, which travel as their copy on the CPU and arrive on the receiver's GPU if it has one."""

import contextlib
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from aiokt.wire.codecs import arrays
from aiokt.wire.codecs.parts import Buffer

_left_on_cpu = ContextVar("left_on_cpu", default=False)


@contextlib.contextmanager
def left_on_cpu() -> Iterator[None]:
    """Decode as a receiver with no GPU does."""
    token = _left_on_cpu.set(True)
    try:
        yield
    finally:
        _left_on_cpu.reset(token)


def current_gpu() -> int | None:
    """This thread's, for another that decodes in its place. None if the process has not begun to use any."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    return cuda.current_device() if cuda is not None and cuda.is_initialized() else None


def onto(gpu: int | None) -> contextlib.AbstractContextManager[object]:
    return contextlib.nullcontext() if gpu is None else sys.modules["torch"].cuda.device(gpu)


def holds(tensor: Any) -> bool:
    return bool(tensor.is_cuda)


def wait_for(tensor: Any) -> None:
    """A copy waits only for this thread's stream, and any other may be using the tensor."""
    import torch

    if tensor.is_cuda:
        torch.cuda.synchronize(tensor.device)


def split_tensor(tensor: Any) -> tuple[Any, ...]:
    arrays.check_dense(tensor)
    wait_for(tensor)
    view, dtype, shape, *_ = arrays.split_tensor(tensor.detach().cpu())
    return view, dtype, shape, tensor.requires_grad, arrays.is_parameter(type(tensor))


# Stored jobs name this, so it keeps its name and parameters.
def build_tensor(data: Buffer, name: str, shape: list[int], requires_grad: bool, parameter: bool) -> Any:
    import torch

    tensor = arrays.build_tensor(data, name, shape, False, False)
    if not _left_on_cpu.get() and torch.cuda.is_available():
        tensor = tensor.cuda()  # It returns when the copy is whole, so any stream may read it.
    return arrays.as_leaf(tensor, requires_grad, parameter)
