"""What an administrator has asked of an installation. The cluster keeps it for the next `kt install`."""

import json
import re
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, TypeVar
from urllib.parse import urlsplit

from aiokt._cluster import placement
from aiokt._cluster.api import ClusterApi, Object, path_to
from aiokt.wire.errors import VersionMismatchError
from aiokt.wire.schema import rules, span_export
from aiokt.wire.schema.cluster import CONFIG_FORMAT, CONFIG_KEY, CONFIG_NAME, NamespaceDefaults
from aiokt.wire.schema.proxies import parse_network
from aiokt.wire.schema.routes import check_grant
from aiokt.wire.schema.shards import SHARDS
from aiokt.wire.version import VERSION

_OPTIONS_KEY = "install.json"
_LABEL = r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?"


@dataclass(frozen=True)
class GatewayOptions:
    image: str | None = None  # one that holds the gateway already
    base_image: str = "python:3.11-slim"
    package_index: str | None = None
    pull_secrets: list[str] = field(default_factory=list)
    tls_secret: str | None = None
    storage: str = "10Gi"
    storage_class: str | None = None
    json_logs: bool = False
    access_log: bool = False
    otlp_endpoint: str | None = None
    trace_ratio: str | None = None
    count: int = 1
    state_secret: str | None = None  # names the database and the bucket, which replace the volume
    cpus: str = "100m"
    memory: str = "256Mi"
    memory_limit: str | None = None
    node_selector: list[str] = field(default_factory=list)
    tolerations: list[str] = field(default_factory=list)
    priority_class: str | None = None
    data_quota: str | None = None
    trusted_proxies: list[str] = field(default_factory=list)

    @property
    def scheme(self) -> str:
        return "https" if self.tls_secret else "http"

    def resources(self) -> Object:
        return placement.resources(self.cpus, self.memory, self.memory_limit)

    def scheduling(self) -> Object:
        """As fields of a pod's spec."""
        given = {
            "nodeSelector": placement.node_selector(self.node_selector),
            "tolerations": [placement.toleration(taint) for taint in self.tolerations],
            "priorityClassName": self.priority_class,
        }
        return {key: value for key, value in given.items() if value}

    def validate(self) -> None:
        if not re.fullmatch(r"\d+(\.\d+)?([KMGTP]i|[kMGTP])", self.storage):
            raise ValueError(f"--storage must be a size such as 10Gi, not {self.storage!r}")
        if self.otlp_endpoint:
            span_export.traces_url(self.otlp_endpoint)
        if self.trace_ratio:
            span_export.trace_ratio(self.trace_ratio)
        rules.check_count(self.count, "--gateways", 1, SHARDS)
        if self.count > 1 and not self.state_secret:
            raise ValueError(
                f"{self.count} gateways need a PostgreSQL database and a bucket to share. Put "
                "AIOKT_DATABASE_URL and AIOKT_BUCKET_URL in a Secret in the install namespace and name it "
                "with --state-secret, or ask for --gateways 1."
            )
        if self.state_secret:
            if "://" in self.state_secret:  # not to be shown, then
                raise ValueError("--state-secret takes the name of a Secret that holds the URLs")
            rules.check_object_name(self.state_secret, "--state-secret")
        if self.priority_class:
            rules.check_object_name(self.priority_class, "--gateway-priority-class")
        if self.data_quota:
            rules.check_size(self.data_quota, "--data-quota")
        for network in self.trusted_proxies:
            parse_network(network)
        self.resources()
        self.scheduling()


Options = TypeVar("Options", GatewayOptions, NamespaceDefaults)


def amended(options: Options, **given: Any) -> Options:
    """None keeps what there is, and empty text restores the default. An empty mapping is a value."""
    defaults = type(options)()
    changes: dict[str, Any] = {}
    for key, value in given.items():
        if value is not None:
            value = [item for item in value if item] if isinstance(value, list) else value
            changes[key] = value if value or value == {} else getattr(defaults, key)
    return replace(options, **changes)


@dataclass(frozen=True)
class InstallPlan:
    install_namespace: str
    gateway: GatewayOptions = field(default_factory=GatewayOptions)
    namespaces: dict[str, NamespaceDefaults] = field(default_factory=dict)
    version: str = VERSION  # of the aiokt that made it
    state_identity: str | None = None  # of the database, once a pod has tried it

    def validate(self) -> None:
        for name in self.install_namespace, *self.namespaces:
            if not re.fullmatch(_LABEL, name):
                raise ValueError(f"{name!r} cannot name a namespace: use up to 63 of a-z, 0-9 and inner '-'")
        if self.install_namespace in self.namespaces:
            raise ValueError(
                f"services cannot run in {self.install_namespace!r}, where they could take the gateway's "
                "rights. Name another with --namespace."
            )
        self.gateway.validate()
        self._validate_hosts()
        for defaults in self.namespaces.values():
            if defaults.queue_system is not None:
                rules.check_choice(defaults.queue_system, "--queue-system", ("kai", "kueue"))
        indexes = self.gateway.package_index, *(each.package_index for each in self.namespaces.values())
        for url in map(urlsplit, filter(None, indexes)):
            if url.scheme not in ("http", "https") or not url.hostname:
                raise ValueError("a package index must be a URL such as https://packages.example.com/simple")
            if "@" in url.netloc:
                raise ValueError(
                    "a package index's URL must hold no login, since it is stored in a ConfigMap. Give "
                    "services theirs in a kt.Secret, and the gateway a ready --image."
                )

    def _validate_hosts(self) -> None:
        grantees: dict[str, str] = {}
        for name, defaults in self.namespaces.items():
            for host in defaults.hosts:
                check_grant(host)
                if (other := grantees.setdefault(host, name)) != name:
                    raise ValueError(
                        f"the host {host} can belong to one namespace, not to both {other!r} and {name!r}. "
                        "To withdraw it, run `kt install -n NAME` with the hosts that stay, or --host ''."
                    )

    def config_data(self) -> dict[str, str]:
        namespaces = {name: asdict(defaults) for name, defaults in self.namespaces.items()}
        gateway = {key: value for key, value in asdict(self.gateway).items() if value is not False}
        identity = {"state_identity": self.state_identity} if self.state_identity else {}
        documents = {
            CONFIG_KEY: {"format": CONFIG_FORMAT, "namespaces": namespaces},
            _OPTIONS_KEY: {"format": CONFIG_FORMAT, "version": self.version, "gateway": gateway, **identity},
        }
        return {key: json.dumps(value, indent=2, sort_keys=True) + "\n" for key, value in documents.items()}


def installed_plan(api: ClusterApi, install_namespace: str) -> InstallPlan | None:
    stored = api.find(path_to("ConfigMap", install_namespace, CONFIG_NAME))
    if stored is None:
        return None
    try:
        enrolment = json.loads(stored["data"][CONFIG_KEY])
        options = json.loads(stored["data"].get(_OPTIONS_KEY, "{}"))
        if enrolment["format"] > CONFIG_FORMAT:
            raise VersionMismatchError(
                f"aiokt {options.get('version')} installed the gateway, and this is {VERSION}: upgrade it"
            )
        namespaces = {name: _known(NamespaceDefaults, each) for name, each in enrolment["namespaces"].items()}
        gateway = _known(GatewayOptions, options.get("gateway", {}))
        version, identity = options.get("version", "unknown"), options.get("state_identity")
        return InstallPlan(install_namespace, gateway, namespaces, version, identity)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(
            f"the ConfigMap {CONFIG_NAME} in {install_namespace!r} is damaged ({error!r}). Mend it, or "
            "delete it and run `kt install` with every namespace."
        ) from None


def _known(cls: type[Options], values: dict[str, Any]) -> Options:
    return cls(**{each.name: values[each.name] for each in fields(cls) if each.name in values})
