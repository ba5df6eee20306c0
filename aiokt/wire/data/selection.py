"""Which items of a key's parts go where, when the key is written into a folder."""

import posixpath

from aiokt.wire.data.file_reading import Excludes
from aiokt.wire.errors import DataStoreError
from aiokt.wire.schema.keys import KeyPart, folders_above
from aiokt.wire.storage.listing import ListedItem, Listing, stays_inside

_LINKS_FOLLOWED = 40


def items_of(
    part: KeyPart, listing: Listing, key: str, *, contents: bool, excludes: Excludes | None = None
) -> list[ListedItem]:
    """Those at or below `key`, under its last name. With `contents` a folder's are at the top. Blocks."""
    if part.kind != "folder":
        stored = {part.key: listing.items[0]}
    else:
        stored = {f"{part.key}/{item.path}": item for item in listing.items}
    name, items = key.rpartition("/")[2], []
    for path, item in (stored or {part.key: ListedItem("", kind="folder")}).items():
        if path == key:
            place = "" if contents and item.kind == "folder" else name
        elif path.startswith(f"{key}/"):
            place = path[len(key) + 1 :] if contents else name + path[len(key) :]
        else:
            continue
        if not place or (excludes and _is_left_out(place, item, excludes)):
            continue
        if part.kind == "value":
            raise DataStoreError(
                f"the key {path!r} holds tensors, not files. Get it into a `dest` of the same shapes, "
                "or leave it out"
            )
        if ".." in place.split("/"):
            raise DataStoreError(
                f"the key {path!r} cannot be written as {place!r}, which would leave its folder. "
                "Get the part after the '..' by its own key, or a folder named '..' with contents=True"
            )
        if item.kind == "link" and not stays_inside(item.target, path.count("/") - key.count("/") - 1):
            item = _followed(path, stored)
        items.append(item._replace(path=place))
    return items


def _is_left_out(place: str, item: ListedItem, excludes: Excludes) -> bool:
    folders = [*folders_above(place), place] if item.kind == "folder" else folders_above(place)
    return any(excludes(f"{each}/") for each in folders) or (item.kind != "folder" and excludes(place))


def _followed(path: str, stored: dict[str, ListedItem]) -> ListedItem:
    """The file that a link names, for when that is not fetched with it."""
    base, _, _ = path.rpartition("/")
    item = stored[path]
    for _ in range(_LINKS_FOLLOWED):
        names = base.split("/")  # not normalized, since a key may have a `..` of its own
        for name in posixpath.normpath(item.target).split("/"):
            names = names[:-1] if name == ".." else [*names, name]
        base, found = "/".join(names[:-1]), stored.get("/".join(names))
        if found is None or found.kind == "folder":
            break
        if (item := found).kind != "link":
            return item
    raise DataStoreError(
        f"the key {path!r} is a link to {stored[path].target!r}, which is no file, and lies outside what "
        "is fetched. Get the folder that holds both, or leave the link out"
    )
