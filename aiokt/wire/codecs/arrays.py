"""NumPy arrays and torch tensors, as a flat view of their memory and the layout to read it by."""

import contextlib
import ctypes
import math
import sys
from typing import Any

from aiokt.wire.codecs import classes
from aiokt.wire.codecs.lowering import Refusal
from aiokt.wire.codecs.parts import BIG_BYTES, Buffer, writable


def is_array(kind: type) -> bool:
    """Other subclasses, such as masked arrays, hold more than their items."""
    numpy = sys.modules.get("numpy")
    return kind is getattr(numpy, "ndarray", None) or kind is getattr(numpy, "memmap", None)


def is_array_scalar(kind: type) -> bool:
    return classes.derives(kind, "numpy", "generic")


def is_tensor(kind: type) -> bool:
    return kind is getattr(sys.modules.get("torch"), "Tensor", None) or is_parameter(kind)


def is_parameter(kind: type) -> bool:
    return kind is getattr(sys.modules.get("torch.nn.parameter"), "Parameter", None)


def split_array(array: Any) -> tuple[memoryview, Any, list[int], str]:
    import numpy
    from numpy.lib.format import descr_to_dtype, dtype_to_descr

    dtype = array.dtype
    description = dtype.str if dtype.names is None else dtype_to_descr(dtype)
    if dtype.hasobject or descr_to_dtype(description) != dtype:
        raise Refusal(f"its dtype is {dtype}")
    order: Any = "F" if array.flags.f_contiguous and not array.flags.c_contiguous else "C"
    data: Any = numpy.asarray(array).ravel(order).view("u1") if array.nbytes else b""
    return memoryview(data), description, list(array.shape), order


def build_array(data: Buffer, description: Any, shape: list[int], order: Any) -> Any:
    import numpy
    from numpy.lib.format import descr_to_dtype

    dtype, view = descr_to_dtype(description), writable(data)
    if dtype.hasobject:
        raise ValueError("an array of objects cannot be read from bytes")
    _check_size(shape, dtype.itemsize, len(view))
    return numpy.ndarray(shape, dtype, view, order=order)


def build_object_array(kind: str, shape: list[int], items: list[Any]) -> Any:
    import numpy

    array = numpy.fromiter(list.copy(items), object, len(items)).reshape(shape)
    return array.astype("T") if kind == "T" else array


def is_dense(tensor: Any) -> bool:
    return str(tensor.layout) == "torch.strided" and not tensor.is_quantized and not tensor.is_nested


def check_dense(tensor: Any) -> None:
    if not is_dense(tensor):
        raise Refusal("it is a sparse, quantized or nested tensor")


def tensor_identity(tensor: Any) -> tuple[Any, ...]:
    """The same for two dense tensors that are one in all but name, as tied weights in a state dict are."""
    memory = tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride()
    return *memory, tensor.dtype, tensor.is_conj(), tensor.is_neg(), tensor.requires_grad, type(tensor)


def split_tensor(tensor: Any) -> tuple[memoryview, str, list[int], bool, bool]:
    if tensor.device.type != "cpu":
        raise Refusal(f"it is a tensor on {tensor.device}", "Send tensor.cpu() instead.")
    check_dense(tensor)
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    dtype = str(tensor.dtype).removeprefix("torch.")
    return _memory(dense), dtype, list(tensor.shape), tensor.requires_grad, is_parameter(type(tensor))


def _memory(tensor: Any) -> memoryview:
    import torch

    if tensor.nbytes >= BIG_BYTES:
        # NumPy keeps the memory alive, and stops torch from moving it. Without NumPy, copy.
        with contextlib.suppress(RuntimeError):
            return memoryview(tensor.view(-1).view(torch.uint8).numpy())
    return memoryview(
        (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()).raw if tensor.nbytes else b""
    )


def build_tensor(data: Buffer, name: str, shape: list[int], requires_grad: bool, parameter: bool) -> Any:
    import torch

    dtype, view = vars(torch).get(name), writable(data)
    if not isinstance(dtype, torch.dtype) or name.startswith(("qint", "quint")):
        raise ValueError(f"torch has no plain dtype {name!r}")
    _check_size(shape, dtype.itemsize, len(view))
    tensor = (
        torch.frombuffer(view, dtype=dtype).view(shape).detach() if view else torch.empty(shape, dtype=dtype)
    )
    return as_leaf(tensor, requires_grad, parameter)


def as_leaf(tensor: Any, requires_grad: bool, parameter: bool) -> Any:
    import torch

    return torch.nn.Parameter(tensor, requires_grad) if parameter else tensor.requires_grad_(requires_grad)


def _check_size(shape: list[int], item_bytes: int, actual_bytes: int) -> None:
    sound = len(shape) <= 64 and all(type(length) is int and 0 <= length < 2**63 for length in shape)
    if not sound or math.prod(shape) * item_bytes != actual_bytes:
        raise ValueError("an array's shape does not match its data")
