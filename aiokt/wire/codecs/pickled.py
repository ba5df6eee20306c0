"""The pickle codec: cloudpickle, with big buffers beside the document and classes that keep their identity.

cloudpickle sends a script's or a notebook's class by value, so the receiver would get a stranger of the
same name, and on the way back the original would have its methods overwritten. Here such a class goes
with its name, and the copy is used only by a receiver that has no class of that name.
"""

import contextlib
import dataclasses
import functools
import io
import operator
import pickle
import pkgutil
import sys
import types
import typing
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import cloudpickle

from aiokt.wire import hooks
from aiokt.wire.codecs import arrays, classes, cuda
from aiokt.wire.codecs.lowering import MAX_DEPTH, refused
from aiokt.wire.codecs.parts import BIG_BYTES, Incoming, Outgoing, Payload, undecodable, writable
from aiokt.wire.errors import SerializationError
from aiokt.wire.former_names import former_name
from aiokt.wire.signatures import annotations_of

# Annotations are evaluated when read. cloudpickle then drops a class's, and fails on a function's
# if one names something that exists only for type checkers.
_LAZY_ANNOTATIONS = sys.version_info >= (3, 14)

# Classes that are whole in this process, and that a copy must not overwrite.
_complete: weakref.WeakSet[type] = weakref.WeakSet()


def encode(value: Any, root: str | None, inline: bool) -> Payload:
    # A class's methods may use a global that cannot be pickled. A receiver that has the class needs none.
    with contextlib.suppress(Exception):
        return Pickler(inline).run(value)
    try:
        return _NamingPickler(inline).run(value)
    except Exception as error:
        raise unpicklable(value, root, error) from None


def decode(payload: Payload) -> Any:
    try:
        return _Unpickler(Incoming(payload)).load()
    except Exception as error:
        raise undecodable("pickle", error) from None


def send_script_by_value() -> None:
    """Have cloudpickle treat the script in a worker as it treats `__main__`: no one else can import it."""
    if script := sys.modules.get(hooks.MAIN_ALIAS):
        cloudpickle.register_pickle_by_value(script)


def is_complete(cls: type) -> bool:
    return cls in _complete


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, inline: bool) -> None:
        self._file = io.BytesIO()
        self._inline = inline
        self._parts = Outgoing()
        self._ids: dict[int, tuple[str, Any] | None] = {}
        self._tensors: dict[tuple[Any, ...], Any] = {}
        super().__init__(self._file, protocol=5)

    def run(self, value: Any) -> Payload:
        send_script_by_value()
        self.dump(value)
        return self._parts.payload(self._file.getvalue())

    def persistent_id(self, value: Any) -> tuple[str, Any] | None:
        kind = type(value)
        if kind is pickle.PickleBuffer:
            view = value.raw()
            if not self._inline and len(view) >= BIG_BYTES and (number := self._parts.add(view)):
                return "view", number
            if not view.readonly:
                return None
            self._ids[id(copy := bytearray(view))] = None  # It stays in the document, whatever its size.
            return "view", copy
        if (kind is bytes or kind is bytearray) and len(value) >= BIG_BYTES and not self._inline:
            if id(value) not in self._ids:
                number = self._parts.add(memoryview(value))
                self._ids[id(value)] = (kind.__name__, number) if number else None
            return self._ids[id(value)]
        return None

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if (kind is types.FunctionType or issubclass(kind, type)) and (
            former := former_name(value.__module__, value.__qualname__)
        ):
            with contextlib.suppress(AttributeError, ValueError):  # it has no name there, and goes by value
                if pkgutil.resolve_name(name := ":".join(former)) is value:
                    return pkgutil.resolve_name, (name,)
        if issubclass(kind, type):
            reduced = super().reducer_override(value)
            by_value = reduced is not NotImplemented and len(reduced) == 6
            return self._reduce_class(value, reduced) if by_value else reduced
        if _LAZY_ANNOTATIONS and kind is types.FunctionType:
            try:
                return super().reducer_override(value)
            except Exception:
                return super().reducer_override(_with_annotations_read(value))
        if _LAZY_ANNOTATIONS and kind is typing.ForwardRef:  # It holds all of its module's globals.
            return kind, (value.__forward_arg__,)
        if hasattr(kind, "__aiokt_state__") and "__reduce__" not in vars(kind):
            return hooks.load_handle, (value.__aiokt_state__(),)
        if issubclass(kind, BaseException) and _has_own_constructor(kind):
            return classes.bare_exception, (kind, value.args), vars(value), None, None, _update
        if arrays.is_tensor(kind) and arrays.is_dense(value) and (reduced := self._reduce_tensor(value)):
            return reduced
        return super().reducer_override(value)

    def _reduce_tensor(self, tensor: Any) -> tuple[Any, ...] | None:
        """None leaves it to torch, which comes back here for the data of a Parameter."""
        on_gpu, plain = cuda.holds(tensor), not tensor.requires_grad and not vars(tensor)
        if not on_gpu and not (plain and tensor.is_cpu and tensor.nbytes >= BIG_BYTES):
            return None
        if plain and not arrays.is_parameter(type(tensor)):
            first = self._tensors.setdefault(arrays.tensor_identity(tensor), tensor)
            if first is not tensor:
                return operator.methodcaller("detach"), (first,)
        module: Any = cuda if on_gpu else arrays
        view, *layout = module.split_tensor(tensor)
        arguments = pickle.PickleBuffer(view), *layout
        return module.build_tensor, arguments, vars(tensor) or None, None, None, _update

    def class_maker(self, cls: type) -> Callable[..., type]:
        return _find_or_make if classes.find_defined(*classes.name_of(cls)) is cls else make_class

    def _reduce_class(self, cls: type, reduced: tuple[Any, ...]) -> tuple[Any, ...]:
        make, args, state, _, _, fill = reduced
        _complete.add(cls)
        maker = self.class_maker(cls)
        if _LAZY_ANNOTATIONS:
            state, fill = (state, annotations_of(cls)), functools.partial(_fill_annotated, fill)
        return maker, (*classes.name_of(cls), make, args), state, None, None, functools.partial(_fill, fill)


class _NamingPickler(Pickler):
    def _reduce_class(self, cls: type, reduced: tuple[Any, ...]) -> tuple[Any, ...]:
        name = classes.name_of(cls)
        return (_find, name) if classes.find_defined(*name) is cls else super()._reduce_class(cls, reduced)


class _Unpickler(pickle.Unpickler):
    def __init__(self, parts: Incoming) -> None:
        super().__init__(io.BytesIO(parts.document))
        self._parts = parts
        self._loaded: dict[int, Any] = {}

    def persistent_load(self, pid: Any) -> Any:
        kind, source = pid
        if type(source) is not int:
            return writable(source)
        if source not in self._loaded:
            build: Any = {"view": writable, "bytes": bytes, "bytearray": bytearray}[kind]
            self._loaded[source] = build(self._parts.take(source))
        return self._loaded[source]


# Stored jobs and targets name the functions below, so they keep their names and parameters.


def make_class(module: str, qualname: str, make: Callable[..., type], args: tuple[Any, ...]) -> type:
    cls = make(*args)  # cloudpickle gives the original, if that is in this process.
    if cls not in _complete:
        cls.__module__, cls.__qualname__ = module, qualname
        classes.name_of(cls)
    return cls


def _find_or_make(module: str, qualname: str, make: Callable[..., type], args: tuple[Any, ...]) -> type:
    cls = classes.find_defined(module, qualname)
    if cls is None:
        return make_class(module, qualname, make, args)
    _complete.add(cls)
    return cls


def _find(module: str, qualname: str) -> type:
    cls = classes.find_defined(module, qualname)
    if cls is None:
        raise SerializationError(
            f"Cannot decode {module}.{qualname}: the receiver has no such class, and it holds something "
            "that cannot be pickled. Define it in a module that both sides import."
        )
    return cls


def _fill(fill: Callable[[type, Any], object], cls: type, state: Any) -> None:
    if cls not in _complete:
        fill(cls, state)
        _complete.add(cls)


def _fill_annotated(fill: Callable[[type, Any], object], cls: type, state: Any) -> None:
    rest, annotations = state
    fill(cls, rest)
    cls.__annotations__ = annotations


def _update(value: object, state: dict[str, Any]) -> None:
    vars(value).update(state)


def _with_annotations_read(function: types.FunctionType) -> types.FunctionType:
    copy = types.FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
    copy.__defaults__, copy.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
    for name in "__dict__", "__doc__", "__module__", "__name__", "__qualname__":
        setattr(copy, name, getattr(function, name))
    copy.__annotations__ = annotations_of(function)
    return copy


def _has_own_constructor(kind: Any) -> bool:
    return kind.__reduce__ is BaseException.__reduce__ and isinstance(kind.__init__, types.FunctionType)


def unpicklable(value: Any, root: str | None, error: Exception) -> SerializationError:
    """Find the innermost part of `value` that cannot be pickled by itself."""
    place, seen = root or "", {id(value)}
    too_deep = isinstance(error, RecursionError) or isinstance(error.__cause__, RecursionError)
    while not too_deep and len(seen) < MAX_DEPTH:
        bad = next(
            ((step, held) for step, held in _inside(value) if id(held) not in seen and _fails(held)), None
        )
        if bad is None:
            break
        step, value = bad
        place += step if place else step.strip("[']")
        seen.add(id(value))
    return refused(place or "the call", "pickle", str(error), "Leave it out, and make it where it is used.")


def _inside(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        yield from ((f"[{key!r:.60}]", held) for key, held in value.items())
    elif isinstance(value, list | tuple):
        yield from ((f"[{index}]", held) for index, held in enumerate(value))
    elif isinstance(value, types.FunctionType):
        import inspect

        with contextlib.suppress(ValueError):  # A closure's cell may be empty.
            used = inspect.getclosurevars(value)
            yield from ((f" -> {name}", held) for name, held in {**used.nonlocals, **used.globals}.items())
    elif hasattr(value, "__dict__"):
        yield from (
            (f".{name}", held) for name, held in vars(value).items() if name[-2:] != "__" or callable(held)
        )
    elif dataclasses.is_dataclass(value):
        yield from (
            (f".{field.name}", getattr(value, field.name, None)) for field in dataclasses.fields(value)
        )


def _fails(value: Any) -> bool:
    try:
        Pickler(inline=False).run(value)
    except Exception:
        return True
    return False
