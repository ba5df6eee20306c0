"""The walk that turns a value into what a format holds natively, and says where it cannot."""

from collections.abc import Iterable
from itertools import chain
from typing import Any

from aiokt.wire.errors import SerializationError

MAX_DEPTH = 100  # A level costs up to five of Python's 1,000 frames.
ATOMS = frozenset({str, int, float, bool, type(None)})

_LONG = 8  # From this length on, checking a container at C speed beats a loop.


class Refusal(Exception):
    """A value cannot be encoded. Each container that this passes through adds its step."""

    is_final = False  # Whether it holds for any other form of the value too.

    def __init__(self, reason: str, way_out: str = "") -> None:
        self.reason = reason
        self.way_out = way_out
        self.steps: list[tuple[str, object]] = []  # Innermost first: how a value was reached, and the value.


class Lowering:
    """Walks lists and dicts, and leaves every other type to a subclass's `other`."""

    codec: str
    way_out: str
    atoms = ATOMS

    def run(self, value: Any, root: str | None) -> Any:
        try:
            return self.lower(value, 0 if root else -2)  # A call's own map and list are not the user's.
        except Refusal as refusal:
            raise self._explain(refusal, value, root) from refusal.__cause__

    def other(self, value: Any, depth: int) -> Any:
        raise NotImplementedError

    def lower(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind in self.atoms:
            return value
        if depth >= MAX_DEPTH:
            raise _TooDeep
        try:
            if kind is list:
                return self.items(value, depth)
            if kind is dict and ATOMS.issuperset(map(type, value)):
                return self.entries(value, depth)
            return self.other(value, depth)
        except Refusal:
            raise
        except RecursionError:
            raise _TooDeep from None
        except Exception as error:  # Properties and serializers are the user's code.
            raise Refusal(f"{type(error).__name__}: {error}") from error

    def items(self, values: Any, depth: int, step: str = "[{}]") -> list[Any]:
        atoms = self.atoms
        if len(values) >= _LONG and depth + 1 < MAX_DEPTH and self._is_flat_or_table(values):
            return values if type(values) is list else list(values)
        lowered = []
        for value in values:
            try:
                lowered.append(value if type(value) in atoms else self.lower(value, depth + 1))
            except Refusal as refusal:
                refusal.steps.append((step.format(len(lowered)), value))
                raise
        return lowered

    def entries(self, mapping: Any, depth: int, step: str = "[{!r:.60}]") -> dict[Any, Any]:
        """Lower the values of `mapping`, and leave its keys as they are."""
        atoms = self.atoms
        lowered = dict(mapping)
        for key, value in mapping.items():
            if type(value) not in atoms:
                try:
                    lowered[key] = self.lower(value, depth + 1)
                except Refusal as refusal:
                    refusal.steps.append((step.format(key), value))
                    raise
        return lowered

    def fields(self, mapping: Any, depth: int) -> dict[str, Any]:
        return self.entries(mapping, depth, ".{}")

    def _is_flat_or_table(self, values: Any) -> bool:
        kinds = set(map(type, values))
        cells: Iterable[Any]
        if kinds == {list}:
            cells = chain.from_iterable(values)
        elif kinds == {dict}:
            cells = chain.from_iterable(chain(map(dict.values, values), values))
        else:
            return kinds <= self.atoms
        return self.atoms.issuperset(map(type, cells))

    def _explain(self, refusal: Refusal, value: Any, root: str | None) -> SerializationError:
        steps = [(root or "", value), *reversed(refusal.steps)]
        reason, way_out = refusal.reason, refusal.way_out or self.way_out
        if isinstance(refusal, _TooDeep):
            seen = set()
            for position, (_, held) in enumerate(steps):
                if id(held) in seen:
                    steps, reason = steps[: position + 1], "it contains itself"
                    way_out = 'Break the cycle, or use serialization="pickle".'
                    break
                seen.add(id(held))
        names = [name for name, _ in steps]
        if root is None and len(names) > 1:
            names[1] = names[1].strip("[']")
        return refused("".join(names) or "the call", self.codec, reason, way_out)


class _TooDeep(Refusal):
    is_final = True

    def __init__(self) -> None:
        super().__init__(f"it is nested more than {MAX_DEPTH} levels deep", "Flatten it.")


def refused(place: str, codec: str, reason: str, way_out: str) -> SerializationError:
    place = place if len(place) <= 160 else f"{place[:160]}..."
    return SerializationError(f"Cannot send {place} as {codec}: {reason}. {way_out}")


def unsupported(value: object) -> Refusal:
    kind = type(value)
    module = (
        "" if kind.__module__ == "builtins" or kind.__module__.startswith("__") else f"{kind.__module__}."
    )
    return Refusal(f"its type is {module}{kind.__qualname__}")
