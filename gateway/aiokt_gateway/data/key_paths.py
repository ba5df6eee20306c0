"""The paths in a key's parts, and which of them a put displaces. An empty folder's ends in a slash."""

import bisect
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from aiokt.wire.errors import DataStoreError
from aiokt.wire.schema.keys import KeyPart, folders_above
from aiokt.wire.storage.listing import ListedItem, Listing


def listed_path(item: ListedItem) -> str:
    return f"{item.path}/" if item.kind == "folder" else item.path


def sorted_paths(listing: Listing) -> list[str]:
    return sorted(map(listed_path, listing.items)) or [""]


class PartPaths(NamedTuple):
    part: KeyPart
    inner: Sequence[str]  # sorted. One that is no folder has just ""

    @property
    def _base(self) -> str:
        return f"{self.part.key}/" if self.part.kind == "folder" else self.part.key

    def starting(self, prefix: str) -> Iterator[str]:
        base = self._base
        if base.startswith(prefix) or prefix.startswith(base):
            rest = prefix[len(base) :]
            for at in range(bisect.bisect_left(self.inner, rest), len(self.inner)):
                if not self.inner[at].startswith(rest):
                    break
                yield base + self.inner[at]

    def has(self, path: str) -> bool:
        return next(self.starting(path), None) == path

    def at_or_below(self, key: str) -> Iterator[str]:
        return itertools.chain([key] * self.has(key), self.starting(f"{key}/"))

    def without(self, listing: Listing, paths: set[str]) -> Listing:
        return Listing([item for item in listing.items if self._base + listed_path(item) not in paths])


def displaced_by(new: PartPaths, olds: Iterable[PartPaths], *, force: bool) -> list[set[str]]:
    """For each of `olds`. Only `force` lets a file take the place of a folder, or a folder that of a file."""
    key, files = new.part.key, set(new.starting(""))
    folders = {folder for path in files for folder in folders_above(path)}
    above = [path for folder in folders_above(key) for path in (folder, f"{folder}/")]

    def is_displaced(path: str) -> bool:
        if path in files or (path.endswith("/") and path[:-1] in folders):
            return True
        clash = path if path in folders else next(filter(files.__contains__, folders_above(path)), None)
        if clash is not None and not force:
            found, put = ("not a folder", "a folder") if clash == path else ("a folder", "a file or a value")
            raise DataStoreError(
                f"the key {clash!r} is {found}, and this would make it {put}. "
                "Remove it first, or replace it with force=True",
                status_code=409,
            )
        return clash is not None

    def lost_by(old: PartPaths) -> set[str]:
        if old.part.key == key and old.part.locale == new.part.locale == "local":
            return set(old.starting(""))  # a pod's folder is no copy to merge into
        return set(filter(is_displaced, [*filter(old.has, above), *old.at_or_below(key)]))

    return list(map(lost_by, olds))


def children(parts: Iterable[PartPaths], key: str) -> list[dict[str, object]]:
    """Of a folder, or of the namespace if `key` is empty. A file is its own child."""
    prefix, locales = f"{key}/" if key else "", dict[str, str]()
    for paths in parts:
        names = {"".join(path[len(prefix) :].partition("/")[:2]) for path in paths.starting(prefix)}
        for name in {key.rpartition("/")[2]} if paths.has(key) else names - {""}:
            is_in_store = locales.get(name) == "store"
            locales[name] = "store" if is_in_store else paths.part.locale
    return [
        {"name": name, "is_directory": name.endswith("/"), "locale": locales[name]}
        for name in sorted(locales)
    ]
