"""`kt.Ref`: a value in the data store, which calls name in place of carrying it.

Decoding one imports this module, so what moves data is imported later, and off the loop.
"""

import asyncio
import contextlib
import contextvars
import functools
import math
import os
from collections.abc import Coroutine, Iterator
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from aiokt._blocking import run
from aiokt._client.options import Serialization, codec_name
from aiokt._resources.access import client_or_default
from aiokt.wire import hooks
from aiokt.wire.errors import SerializationError
from aiokt.wire.schema.data import check_object_id

if TYPE_CHECKING:
    from aiokt._client.connection.repeating import SessionSource
    from aiokt._client.data.access import DataAccess
    from aiokt.wire.codecs import Payload

T = TypeVar("T")
V = TypeVar("V", covariant=True)

_encoded: contextvars.ContextVar[dict[str, None] | None] = contextvars.ContextVar("aiokt_refs", default=None)


class Ref(Generic[V]):
    """As an argument, or in `init_args`, it arrives as its value. Deeper in a value it arrives as itself."""

    def __init__(self, state: dict[str, Any], may_unpickle: bool = False) -> None:
        hooks.refs_exist = True
        self._state = state
        self._id = check_object_id(state["ref"])
        self._size = int(state["size"])
        self._may_unpickle = may_unpickle
        self._client: SessionSource | None = None

    def __repr__(self) -> str:
        return f"<aiokt.Ref {self._id[:8]} of {self._size:,} bytes>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Ref) and self._id == other._id

    def __hash__(self) -> int:
        return hash(self._id)

    def __aiokt_state__(self) -> dict[str, Any]:
        if (encoded := _encoded.get()) is not None:
            encoded[self._id] = None
        return dict(self._state)

    def __reduce__(self) -> tuple[Any, ...]:
        return hooks.load_pickled_ref, (self.__aiokt_state__(),)

    def __copy__(self) -> "Ref[V]":
        return self

    def __deepcopy__(self, _: object) -> "Ref[V]":
        return self

    async def get_async(self, *, serialization: Serialization | None = None, client: Any = None) -> V:
        """A pickle that someone else has made is loaded only with `serialization="pickle"`."""
        await load_data_path()
        return await self._get(serialization, client)

    def get(self, *, serialization: Serialization | None = None, client: Any = None) -> V:
        return run(self._get(serialization, client))

    def _get(self, serialization: Serialization | None, client: Any) -> Coroutine[Any, Any, V]:
        from aiokt.wire.codecs.cuda import current_gpu

        return self._load(may_unpickle=serialization == "pickle", gpu=current_gpu(), client=client)

    async def delete_async(self, *, client: Any = None) -> None:
        """Harmless if it is gone. It stays for the jobs and services that were given it."""
        access = await self._access(client)
        from aiokt._client.data.values import forget_value

        await access.gateway("data.delete", {"id": self._id})
        forget_value(self._id)

    def delete(self, *, client: Any = None) -> None:
        run(self.delete_async(client=client))

    @property
    def _hint(self) -> str:
        """What a replica that has it may be known by."""
        return f"{self._id},{self._state.get('replica', '')}"

    async def _access(self, client: Any, *, as_worker: bool = False) -> "DataAccess":
        await load_data_path()
        from aiokt._client.data.access import DataAccess
        from aiokt._client.data.leases import client_of

        client = client or self._client or client_of(self._state.get("owner"))
        return DataAccess(str(self._state["namespace"]), client, as_worker)

    async def _load(
        self, *, may_unpickle: bool, gpu: int | None, client: Any = None, as_worker: bool = False
    ) -> Any:
        access = await self._access(client, as_worker=as_worker)
        from aiokt._client.data.values import load_value
        from aiokt.wire.codecs import cuda, decode

        payload, codec = await load_value(access, self._id)
        if codec.startswith("pickle") and not (may_unpickle or self._may_unpickle):
            way_out = (
                "Allow it with Compute(allowed_serialization=[..., 'pickle'])"
                if as_worker
                else 'If you trust whoever made it, use get(serialization="pickle")'
            )
            raise SerializationError(f"{self!r} holds a pickle, and loading one runs code. {way_out}")

        def decoded() -> Any:
            with cuda.onto(gpu):
                return decode(payload, codec)

        return await asyncio.to_thread(decoded)


async def ref_async(
    value: T,
    ttl: float | None = None,
    *,
    serialization: Serialization | None = None,
    namespace: str | None = None,
    client: Any = None,
) -> Ref[T]:
    """Send `value` once. It lives as long as this client, or for `ttl` seconds whatever happens to that."""
    if ttl is not None and (
        isinstance(ttl, bool) or not isinstance(ttl, int | float) or not 0 < ttl < math.inf
    ):
        raise ValueError(f"ttl must be a number of seconds above 0, or None, not {ttl!r:.80}")
    if isinstance(value, Ref):
        raise TypeError(f"{value!r} is a ref already; pass it as it is")

    def prepare() -> tuple[Any, str, "Payload"]:
        from aiokt.wire.codecs import encode

        codec = codec_name("serialization", serialization or "msgpack")
        return client_or_default(client), codec, encode(value, codec, root="value")

    client, codec, payload = await asyncio.to_thread(prepare)
    return await ref_to(payload, codec, client, namespace or client.namespace, ttl=ttl)


def ref(
    value: T,
    ttl: float | None = None,
    *,
    serialization: Serialization | None = None,
    namespace: str | None = None,
    client: Any = None,
) -> Ref[T]:
    """The blocking form of `ref_async`."""
    return run(ref_async(value, ttl, serialization=serialization, namespace=namespace, client=client))


async def ref_to(
    payload: "Payload",
    codec: str,
    client: "SessionSource | None",
    namespace: str,
    *,
    ttl: float | None = None,
    owner: str | None = None,
    is_call: bool = False,
) -> Ref[Any]:
    """A worker gives no `client`, and its caller as the `owner`. `is_call`: it holds a call's arguments."""
    await load_data_path()
    from aiokt._client.data.access import DataAccess
    from aiokt._client.data.leases import owner_for
    from aiokt._client.data.values import store_value

    access = DataAccess(namespace, client, has_no_token=client is None)
    if client is not None and ttl is None:
        owner = owner_for(client, namespace)
    terms = {"ttl": float(ttl)} if ttl is not None else {"owner": owner}
    stored = await store_value(access, payload, codec, terms, may_stay_in_pod=ttl is None)
    replica = os.environ.get("POD_NAME") if stored.is_in_pod else None
    extras = {"owner": owner and owner_tag(owner), "replica": replica, "call": is_call}
    if codec != "pickle":  # whose bytes vary
        extras["hash"] = stored.hash
    state = {"ref": stored.id, "namespace": namespace, "size": stored.size}
    made = Ref[Any](state | {name: each for name, each in extras.items() if each}, codec == "pickle")
    made._client = client
    return made


def owner_tag(owner: str) -> str:
    """Enough for the owner's process to know its own refs, and too little for others to release them."""
    return owner[:12]


def stored_ref(id: str, size: int, client: "SessionSource", namespace: str, may_unpickle: bool) -> Ref[Any]:
    made = Ref[Any]({"ref": id, "namespace": namespace, "size": size}, may_unpickle)
    made._client = client
    return made


@contextlib.contextmanager
def noting_refs() -> Iterator[dict[str, None]]:
    """Collects the ids of the refs that the block encodes, at any depth."""
    found: dict[str, None] = {}
    token = _encoded.set(found)
    try:
        yield found
    finally:
        _encoded.reset(token)


@functools.cache
def _import_data_path() -> None:
    import aiokt._client.data.leases
    import aiokt._client.data.values  # noqa: F401


async def load_data_path() -> None:
    if not _import_data_path.cache_info().currsize:
        await asyncio.to_thread(_import_data_path)
