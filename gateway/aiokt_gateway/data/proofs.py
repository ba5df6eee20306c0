"""A token that may only call must send every chunk, or knowing a hash would be as good as having the data."""

from collections import OrderedDict

from aiokt.wire.storage.listing import Sizes

_CHUNKS_REMEMBERED = 500_000


class UploadProofs:
    """What is forgotten, as by a change of gateway, is asked for again."""

    def __init__(self) -> None:
        self._sent: OrderedDict[tuple[str, str, str], None] = OrderedDict()

    def note(self, namespace: str, id: str, digests: list[str]) -> None:
        for digest in digests:
            self._sent[namespace, id, digest] = None
        while len(self._sent) > _CHUNKS_REMEMBERED:
            self._sent.popitem(last=False)

    def owed(self, namespace: str, id: str, sizes: Sizes) -> list[str]:
        return [digest for digest in sizes if (namespace, id, digest) not in self._sent]

    def forget(self, namespace: str, id: str, sizes: Sizes) -> None:
        for digest in sizes:
            self._sent.pop((namespace, id, digest), None)
