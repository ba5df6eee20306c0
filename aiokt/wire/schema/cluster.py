"""What `kt install`, the client and the gateway agree on about the objects in a cluster."""

from dataclasses import dataclass, field
from typing import Any, Literal

GATEWAY_NAME = "aiokt-gateway"  # its Deployment and its Service, in the install namespace
GATEWAY_PORT = 8080
NAMES_PORT, NAMES_POD_PORT = 80, 8081  # of its Service and of its pods, for http://<service>.<namespace>

CONFIG_NAME = "aiokt-config"  # a ConfigMap in the install namespace
CONFIG_KEY = "config.json"  # {"format": CONFIG_FORMAT, "namespaces": {name: NamespaceDefaults}}
CONFIG_FORMAT = 1

# Every object of ours has KIND_LABEL. Those of a service also have SERVICE_LABEL, and its pods GROUP_LABEL.
KIND_LABEL = "aiokt.dev/kind"
SERVICE_LABEL = "aiokt.dev/service"
GROUP_LABEL = "aiokt.dev/group"
CAPACITY_LABEL = "aiokt.dev/capacity"  # on the pods of a spot service: "spot" or "on-demand"

TOKEN_KIND = "token"  # a Secret with the keys "token" and "scope", and perhaps "limits"
RECORD_KIND = "record"  # a Secret that owns the service's other objects
CREDENTIAL_KIND = "credential"  # a Secret that a service's pods read
SECRET_KIND = "secret"  # a user's kt.Secret
VOLUME_KIND = "volume"  # a user's kt.Volume
REPLICA_KIND = "replica"  # a service's pods and what makes them
NAME_KIND = "name"  # a Service that makes <service>.<namespace> lead to the gateway

TOKEN_PREFIX = "aiokt-token-"  # followed by the token's name
RECORD_PREFIX = "aiokt-record-"  # followed by the service's name
CREDENTIAL_PREFIX = "aiokt-credential-"  # followed by the service's name
RESERVED_PREFIXES = (TOKEN_PREFIX, RECORD_PREFIX, CREDENTIAL_PREFIX)

CONTAINER_NAME = "aiokt"  # the one in a service's pod that runs the pod server


@dataclass(frozen=True)
class NamespaceDefaults:
    """What an administrator sets for the pods of one enrolled namespace."""

    pull_secrets: list[str] = field(default_factory=list)
    package_index: str | None = None
    security_context: dict[str, Any] | None = None  # the pod's, in place of ours
    service_accounts: list[str] = field(default_factory=list)  # those that a service may ask for
    allow_host_access: bool = False
    hosts: list[str] = field(default_factory=list)  # those that its services' routes may have
    queue_system: Literal["kai", "kueue"] | None = None  # what a service's `queue` names


def _rule(group: str, resources: str, verbs: str) -> dict[str, list[str]]:
    return {"apiGroups": [group], "resources": resources.split(), "verbs": verbs.split()}


# The gateway's Role in each enrolled namespace. Pods are created only as dry runs, to ask admission.
NEEDED_RULES = [
    _rule("apps", "deployments statefulsets", "list create patch delete"),
    _rule("", "pods", "list watch create patch delete"),
    _rule("", "services", "create patch delete"),
    _rule("", "secrets", "get list watch create patch update delete"),
    _rule("", "persistentvolumeclaims", "get list create delete"),
    _rule("", "events", "list watch"),
]
# Rights that the first release's Role lacks, under what is off without them. Every new right goes here.
OPTIONAL_RULES = {
    "edits made to a service with kubectl are not put back": [
        _rule("apps", "deployments statefulsets", "watch update"),
        _rule("apps", "replicasets", "list delete"),
    ],
    "services do not answer at <service>.<namespace>": [_rule("", "services", "list watch")],
    "a drain may take all of a service's replicas at once": [
        _rule("policy", "poddisruptionbudgets", "list watch create patch delete")
    ],
}
# Only where KAI is chosen: a namespace's administrator cannot grant a right that they lack.
_KAI_RULES = {
    "KAI admits a gang pod by pod": [_rule("scheduling.run.ai", "podgroups", "create patch delete")]
}


def optional_rules(defaults: NamespaceDefaults) -> dict[str, list[dict[str, list[str]]]]:
    return OPTIONAL_RULES | (_KAI_RULES if defaults.queue_system == "kai" else {})


# Its Role in its own namespace.
GATEWAY_RULES = [{**_rule("", "configmaps", "list watch"), "resourceNames": [CONFIG_NAME]}]

# An optional ClusterRole. Without it the gateway cannot tell which labels the cluster's nodes go by, and
# volumes are ReadWriteOnce unless they ask for more.
CLUSTER_RULES = [_rule("", "nodes", "get list"), _rule("storage.k8s.io", "storageclasses", "list")]
