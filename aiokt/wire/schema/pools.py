"""How a call to a pool says which code it runs.

A *snapshot* is an object of the data store, with the items below. Whoever knows its id can read it, so
that goes only in the call option "code", which no operation gives back.
"""

from typing import NamedTuple, Self

from aiokt.wire.schema.data import check_object_id

DESCRIPTION = "code.json"  # a `Code`
PROJECT = "project"  # a folder
BLOBS = "blobs"  # a folder with those that the `Code` names, by digest


class SnapshotName(NamedTuple):
    id: str
    digest: str  # of its listing. Snapshots with the same one may share a process

    def __str__(self) -> str:
        return f"{self.id},{self.digest}"

    @classmethod
    def parse(cls, option: str) -> Self:
        id, _, digest = option.partition(",")
        return cls(check_object_id(id), digest)
