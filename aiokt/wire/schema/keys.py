"""Keys of the data store: paths within a namespace, which are never paths on a disk."""

from dataclasses import dataclass
from typing import Literal

MAX_KEY_BYTES = 1024  # of one that is put. What lies inside a folder may have a longer one

KeyKind = Literal["file", "folder", "value"]


@dataclass(frozen=True)
class KeyPart:
    """What is left of one put. A folder's items lie below `key`, and a file's one item is at it."""

    key: str
    id: str
    kind: KeyKind
    locale: Literal["store", "local"] = "store"


def key_bytes(key: str) -> bytes:
    return key.encode(errors="surrogateescape")


def normal_key(key: object, *, may_be_empty: bool = False) -> str:
    """Outer and doubled slashes do not matter. `..` is a name like any other."""
    if not isinstance(key, str):
        raise TypeError(f"a key must be a string such as 'models/v3', not {key!r:.80}")
    try:
        spelled = key_bytes(key).decode(errors="surrogateescape")
    except UnicodeEncodeError:
        spelled = "\0"
    if "\0" in spelled:
        raise ValueError(f"the key {key!r:.200} has a character that no file's name can have")
    normal = "/".join(name for name in spelled.split("/") if name not in ("", "."))
    if not (normal or may_be_empty):
        raise ValueError(f"the key {key!r:.200} is empty; give one such as 'models/v3'")
    return normal


def check_key_size(key: str) -> None:
    if len(key_bytes(key)) > MAX_KEY_BYTES:
        raise ValueError(f"the key {key!r:.80}... is longer than {MAX_KEY_BYTES} bytes")


def folders_above(path: str) -> list[str]:
    return [path[:at] for at, character in enumerate(path) if character == "/"]
