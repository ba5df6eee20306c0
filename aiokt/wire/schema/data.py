"""What the gateway says of an object in the data store."""

import re
import secrets
from dataclasses import dataclass

DATA_PATH = "/_/data"  # on a pod's port, and then a grant
OWN_POD_VARIABLE = "AIOKT_OWN_POD"  # the URL, grant included, at which a pod serves its own processes


@dataclass(frozen=True)
class ChunkHolder:
    """A pod, or with no fields the gateway's store."""

    service: str = ""
    replica: str = ""
    url: str = ""  # with a grant for this one object. Only pods are told it
    may_fetch: bool = False  # what it lacks. If it came after the reader, that could go round in a circle


@dataclass(frozen=True)
class OpenedObject:
    listing: bytes
    holders: tuple[ChunkHolder, ...] = ()  # in the order in which to try them
    directory: str | None = None  # has its chunks, on the reader's own machine
    checked: float | None = None  # those there that have not changed since this time have their hashes
    lasts: float | None = None  # seconds, if only a time to live keeps it
    has_links: bool = False  # whether the store can give URLs for its chunks


def new_object_id() -> str:
    """Within a namespace, to know it is the right to read the object."""
    return secrets.token_hex(16)


def check_object_id(id: object) -> str:
    if not isinstance(id, str) or not re.fullmatch(r"[0-9a-f]{32}", id):
        raise ValueError(f"{id!r:.80} is not the id of a ref")
    return id
