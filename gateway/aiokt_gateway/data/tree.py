"""From whom a reader takes an object. Pods form a binary tree, in the order in which they came."""

from collections.abc import Container, Sequence

from aiokt.wire.schema.data import ChunkHolder
from aiokt_gateway.store.data_tables import PodCopy

_FRESH_FOR = 100.0  # a pod confirms its copies every 30 s
_SPARES = 8


def holders_for_pod(
    copies: Sequence[PodCopy], reader: str, now: float, *, is_stored: bool
) -> list[ChunkHolder]:
    """Its parent; others that came before it, the root last; the store; and whoever else may have it."""
    live = [copy for copy in copies if copy.replica == reader or _is_fresh(copy, now)]
    turn = next((turn for turn, copy in enumerate(live) if copy.replica == reader), len(live))
    earlier = [(turn - 1) // 2, *range(turn - 1, max(turn - _SPARES, 0), -1), 0] if turn else []
    others = [*live[turn + 1 :][:_SPARES], *_silent(copies, now)]
    return [
        *(_holder(live[each], may_fetch=True) for each in dict.fromkeys(earlier)),
        *([ChunkHolder()] if is_stored else []),
        *(_holder(copy, may_fetch=False) for copy in others if copy.replica != reader),
    ]


def with_gone_as_silent(copies: Sequence[PodCopy], service: str, replicas: Container[str]) -> list[PodCopy]:
    """Or after a deploy each new pod would wait for the old ones, whose addresses answer nothing."""
    return [
        copy._replace(seen=0.0) if copy.service == service and copy.replica not in replicas else copy
        for copy in copies
    ]


def holders_for_client(copies: Sequence[PodCopy], now: float, *, is_stored: bool) -> list[ChunkHolder]:
    """It reads through the gateway, so it gets no grants."""
    pods = [*[copy for copy in copies if _is_fresh(copy, now)][:_SPARES], *_silent(copies, now)]
    return [ChunkHolder()] * is_stored + [ChunkHolder(copy.service, copy.replica) for copy in pods]


def _is_fresh(copy: PodCopy, now: float) -> bool:
    return now - copy.seen < _FRESH_FOR


def _silent(copies: Sequence[PodCopy], now: float) -> list[PodCopy]:
    """They may only have been without a gateway."""
    return sorted((copy for copy in copies if not _is_fresh(copy, now)), key=lambda copy: -copy.seen)[
        :_SPARES
    ]


def _holder(copy: PodCopy, *, may_fetch: bool) -> ChunkHolder:
    return ChunkHolder(copy.service, copy.replica, copy.url, may_fetch)
