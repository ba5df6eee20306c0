"""Walk the way from this machine to a service, and say at which step it breaks."""

import asyncio
import functools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from aiokt._blocking import run
from aiokt._client.client import default_client
from aiokt._cluster import manifests, move, rights
from aiokt._cluster.api import ClusterApi, Refused, path_of, path_to
from aiokt._cluster.lookups import gateway_scheme, namespace_token
from aiokt._cluster.plan import installed_plan
from aiokt._cluster.rollout import Obstacle, find_obstacle, gateway_pods, is_ready, is_stopping
from aiokt._config import config
from aiokt.wire.backoff import backoff
from aiokt.wire.errors import AuthError, Error, GatewayUnavailable, ProtocolError
from aiokt.wire.schema.cluster import CONFIG_NAME, NEEDED_RULES, optional_rules
from aiokt.wire.schema.shards import SHARDS
from aiokt.wire.version import VERSION

_TIMEOUT = 60.0
_Step = Callable[[], str | None]  # None if it does not apply


@dataclass(frozen=True)
class CheckResult:
    check: str
    state: str  # "ok", "warning", "failed", or "unknown" when this user may not look
    detail: str


class _Impaired(Exception):
    """Deploying works, but something else does not."""


def findings() -> Iterator[CheckResult]:
    """Each step needs those before it, so they end with the first failure."""
    for name, step in _steps():
        try:
            if detail := step():
                yield CheckResult(name, "ok", detail)
        except _Impaired as error:
            yield CheckResult(name, "warning", str(error))
        except Refused as error:
            yield CheckResult(name, "unknown", f"only an administrator can tell: {error}")
        except (Error, ValueError) as error:
            yield CheckResult(name, "failed", str(error))
            return


def _steps() -> Iterator[tuple[str, _Step]]:
    cluster = _ClusterChecks()
    if config.backend == "kubernetes" and not config.api_url:
        yield from cluster.steps().items()
    yield "connection", connection
    yield from _SharingChecks(cluster.wanted, cluster.shortfall).steps().items()
    yield "files", _files


def connection(namespace: str | None = None) -> str:
    namespace = namespace or config.namespace
    services = _ask("services", namespace)
    where = config.api_url or f"the {config.backend} gateway"
    return f"{where} takes your token for {namespace!r}; services there: {len(services)}"


def _files() -> str:
    try:
        found = _ask("blobs.check", config.namespace)
    except AuthError:  # a `call` token sees what the gateway has found by itself
        services = _ask("services", config.namespace)
        found = {"lost": [each["name"] for each in services if each.get("lost_files")], "mended": []}
    except ProtocolError:
        raise _Impaired("this gateway is too old to tell whether it has lost any; upgrade it") from None
    if found["lost"]:
        raise Error(
            f"the gateway has lost files of {', '.join(found['lost'])}, so no new pod of theirs can start. "
            "Deploy them again, or run `kt restore FILE`, which also brings back jobs."
        )
    if found["mended"]:
        raise _Impaired(
            f"the gateway lost files of {', '.join(found['mended'])}, and their pods gave them back. "
            "If it lost its volume, earlier revisions and jobs went too: `kt restore FILE` brings them back."
        )
    return "the gateway has the code of every service"


def _ask(operation: str, namespace: str) -> Any:
    try:
        return run(asyncio.wait_for(default_client()._operate(operation, {}, namespace), _TIMEOUT))
    except TimeoutError:
        raise GatewayUnavailable(f"the gateway gave no answer in {_TIMEOUT:.0f} s") from None


def await_enrolment(namespace: str) -> None:
    """A gateway hears of a new namespace, and the proxy of a new gateway, a moment late."""
    deadline, failures = time.monotonic() + 20, 0
    while time.monotonic() < deadline:
        try:
            connection(namespace)
            return
        except (AuthError, GatewayUnavailable):
            failures += 1
            time.sleep(backoff(failures, 0.25, 1.0))
    connection(namespace)


class _SharingChecks:
    """What gateways that share their state say of it, and of each other."""

    def __init__(self, wanted: int, shortfall: str | None) -> None:
        self._wanted, self._shortfall = wanted, shortfall

    def steps(self) -> dict[str, _Step]:
        parts = {name: functools.partial(self._part, name) for name in ("database", "bucket")}
        return {**parts, "gateways": self._gateways}

    @functools.cached_property
    def _view(self) -> Any:
        """None for a lone gateway, which has one shard."""
        try:
            view = _ask("gateways", config.namespace)
        except ProtocolError:  # of an earlier release
            return None
        return None if [each["shards"] for each in view["gateways"]] == [1] else view

    def _part(self, name: str) -> str | None:
        if self._view and self._view[name]:
            raise GatewayUnavailable(self._view[name])
        return self._view and "it answers"

    def _gateways(self) -> str | None:
        if self._shortfall:
            raise GatewayUnavailable(f"some are missing. {self._shortfall}")
        if not self._view:
            return None
        gateways = self._view["gateways"]
        listed = ", ".join(
            f"{each['name']} ({each['version']}, {each['shards']} shards{', leaving' * each['leaving']})"
            for each in gateways
        )
        if (staying := sum(not each["leaving"] for each in gateways)) < self._wanted:
            raise GatewayUnavailable(
                f"only {staying} of {self._wanted} are in touch with the database: {listed}. The logs of "
                "the other pods say why."
            )
        if unowned := SHARDS - sum(each["shards"] for each in gateways):
            raise _Impaired(f"{unowned} of {SHARDS} shards wait for an owner: {listed}")
        return listed


class _ClusterChecks:
    api: ClusterApi

    def __init__(self) -> None:
        self.home, self.namespace = config.install_namespace, config.namespace
        self.mend = f"Run `kt install --namespace {self.namespace}`."
        self.wanted = 1  # gateways
        self.shortfall: str | None = None  # why fewer are ready

    def steps(self) -> dict[str, _Step]:
        steps = self.cluster, self.installation, self.gateway, self.version, self.enrolment, self.token
        return {step.__name__: step for step in steps}

    def cluster(self) -> str:
        self.api = ClusterApi.configured()
        version = self.api.request("GET", "/version").get("gitVersion")
        context = self.api.context
        return f"Kubernetes {version} at {context.server}, context {context.name or 'of this pod'}"

    def installation(self) -> str:
        return f"in the namespace {self.home!r}, serving {gateway_scheme(self.api, self.home)}"

    def gateway(self) -> str:
        obstacle, plan = find_obstacle(self.api, self.home), installed_plan(self.api, self.home)
        if plan and plan.gateway.state_secret:
            if not move.is_on_volume(self.api, self.home):
                self.wanted = plan.gateway.count
                return self._shared_gateways(obstacle)
            unfinished = "a move to a shared state is not finished"
            if obstacle:
                raise GatewayUnavailable(f"it is not up, since {unfinished}. Nothing is lost. {move.WAYS_ON}")
            raise _Impaired(f"it serves from its volume, since {unfinished}. {move.WAYS_ON}")
        if obstacle:
            raise GatewayUnavailable(f"the gateway is not up: {obstacle.text}")
        return "its pod is ready"

    def _shared_gateways(self, obstacle: Obstacle | None) -> str:
        """Goes on while any is ready, since that one may know what is wrong with the others."""
        ready = sum(is_ready(pod) and not is_stopping(pod) for pod in gateway_pods(self.api, self.home))
        why = obstacle.text if obstacle else "the Deployment is scaled down. Run `kt install`."
        if not ready:
            raise GatewayUnavailable(f"no gateway is up: {why}")
        if ready < self.wanted:
            self.shortfall = f"{ready} of {self.wanted} pods are ready: {why}"
            raise _Impaired(self.shortfall)
        if obstacle:
            raise _Impaired(f"the pods are being replaced: {why}")
        return "its pod is ready" if ready == 1 else f"{ready} pods are ready"

    def version(self) -> str:
        if (plan := installed_plan(self.api, self.home)) is None:
            raise ValueError(f"the ConfigMap {CONFIG_NAME} is missing. {self.mend}")
        if plan.version != VERSION:
            return f"installed by aiokt {plan.version}, and this is {VERSION}; `kt install` makes them equal"
        return f"aiokt {VERSION}"

    def enrolment(self) -> str:
        plan = installed_plan(self.api, self.home)
        if plan is None or self.namespace not in plan.namespaces:
            raise ValueError(f"the namespace {self.namespace!r} is not enrolled. {self.mend}")
        role, binding = (
            self.api.find(path_of(item)) for item in manifests.enrolment(self.home, self.namespace)[:2]
        )
        if not role or not binding:
            raise ValueError(f"the gateway's rights in {self.namespace!r} are missing. {self.mend}")
        granted = role.get("rules") or []
        if lacking := ", ".join(rights.lacking(granted, NEEDED_RULES)):
            raise ValueError(f"in {self.namespace!r} the gateway may not {lacking}. {self.mend}")
        for name in plan.namespaces[self.namespace].pull_secrets:
            if self.api.find(path_to("Secret", self.namespace, name)) is None:
                raise ValueError(
                    f"the pull secret {name!r} is not in {self.namespace!r}. Create it, or name another with "
                    f"`kt install --namespace {self.namespace} --pull-secret NAME`."
                )
        off = [
            f"{what}, since the gateway may not {lacking}"
            for what, rules in optional_rules(plan.namespaces[self.namespace]).items()
            if (lacking := ", ".join(rights.lacking(granted, rules)))
        ]
        if off:
            raise _Impaired(f"{'; '.join(off)}. {self.mend}")
        return f"the gateway has its rights in {self.namespace!r}"

    def token(self) -> str:
        if config.token:
            return "from your settings"
        namespace_token(self.api, self.namespace)
        return f"from the namespace {self.namespace!r}"
