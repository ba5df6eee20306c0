"""Which service has which route, as the stored records say. Every gateway knows them all."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from aiokt.wire.errors import AuthError
from aiokt.wire.schema.routes import normal_route, split_route
from aiokt_gateway.control.records import Record
from aiokt_gateway.service_key import ServiceKey

Grants = Mapping[str, str] | None  # by host or wildcard, its namespace. None: any may use any


class RouteMatch(NamedTuple):
    key: ServiceKey
    prefix: str


class _Entry(NamedTuple):
    prefix: str
    created: float
    key: ServiceKey


def _grantee(grants: Grants, host: str) -> str | None:
    """A wildcard stands for one label, and yields to a name."""
    return grants.get(host) or grants.get(f"*.{host.partition('.')[2]}") if grants else None


def _may_use(grants: Grants, namespace: str, host: str) -> bool:
    return grants is None or _grantee(grants, host) == namespace


def granted_routes(grants: Grants, namespace: str, routes: Iterable[str]) -> tuple[str, ...]:
    """Those that are in force: a host may have been withdrawn since the deploy."""
    normal = dict.fromkeys(map(normal_route, routes))
    return tuple(route for route in normal if _may_use(grants, namespace, split_route(route)[0]))


class RouteTable:
    def __init__(self, grants: Callable[[], Grants]) -> None:
        self._grants = grants
        self._routes: dict[ServiceKey, tuple[float, tuple[str, ...]]] = {}
        self._by_host: dict[str, list[_Entry]] = {}  # the longest prefix first

    @property
    def is_in_use(self) -> bool:
        return bool(self._by_host or self._grants())

    def note(self, key: ServiceKey, record: Record | None) -> None:
        """A candidate's routes wait until it serves, unless nothing does."""
        current = record.current() if record else []
        routes = current[0].spec.serving.routes if current else ()
        created = record.created if record and routes else 0.0
        before = self._routes.pop(key, (0.0, ()))
        if routes:
            self._routes[key] = created, routes
        if before == (created, routes):
            return
        for host in {split_route(route)[0] for route in (*before[1], *routes)}:
            entries = [entry for entry in self._by_host.pop(host, ()) if entry.key != key]
            entries += [_Entry(path, created, key) for name, path in map(split_route, routes) if name == host]
            if entries:  # should two records have one route after all, every gateway picks the same
                self._by_host[host] = sorted(entries, key=lambda entry: (-len(entry.prefix), entry))

    def grantee(self, host: str) -> str | None:
        """The namespace that it was granted to."""
        return _grantee(self._grants(), host)

    def knows(self, host: str) -> bool:
        return host in self._by_host or self.grantee(host) is not None

    def find(self, host: str, path: str) -> RouteMatch | None:
        for prefix, _, key in self._by_host.get(host, ()):
            is_below = path.startswith(prefix) and path[len(prefix) : len(prefix) + 1] in ("", "/")
            if is_below and _may_use(self._grants(), key.namespace, host):
                return RouteMatch(key, prefix)
        return None

    def require_granted(self, namespace: str, routes: Iterable[str]) -> None:
        for host, _ in map(split_route, routes):
            if not _may_use(self._grants(), namespace, host):
                own = sorted(name for name, owner in (self._grants() or {}).items() if owner == namespace)
                flags = "".join(f" --host {name}" for name in (*own, host)).replace("*", r"\*")
                raise AuthError(
                    f"the namespace {namespace!r} may not use the host {host}. An administrator can "
                    f"grant it with `kt install -n {namespace}{flags}`",
                    status_code=403,
                )

    def require_free(
        self, key: ServiceKey, routes: Iterable[str], others: Iterable[tuple[ServiceKey, Record | None]]
    ) -> None:
        """A candidate holds its routes already."""
        wanted = set(map(normal_route, routes))
        for other, record in others:
            for revision in record.current() if record and other != key else ():
                for route in sorted(wanted.intersection(map(normal_route, revision.spec.serving.routes))):
                    if _may_use(self._grants(), other.namespace, split_route(route)[0]):
                        name = other.name if other.namespace == key.namespace else other
                        raise ValueError(
                            f"the route {route} is taken by the service {name}. "
                            "Deploy that one without it, or tear it down"
                        )
