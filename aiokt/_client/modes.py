"""Whether a handle or a job is awaited or blocks, as a type parameter."""

from typing import Literal, TypeVar

Awaited = Literal[True]
Blocking = Literal[False]
Mode = TypeVar("Mode", bound=bool, covariant=True)
