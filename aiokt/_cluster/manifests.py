"""The Kubernetes objects of an installation, as a pure function of its plan. None holds a secret."""

import base64
import copy
import hashlib
from itertools import chain
from typing import Any

from aiokt._cluster import gateway_pod
from aiokt._cluster.api import API_VERSIONS, Object
from aiokt._cluster.gateway_pod import LABELS
from aiokt._cluster.lookups import DEFAULT_TOKEN, USER_ROLE
from aiokt._cluster.plan import InstallPlan
from aiokt._cluster.source import bootstrap_script, source_parts
from aiokt.wire.schema import cluster
from aiokt.wire.schema.cluster import (
    GATEWAY_NAME,
    GATEWAY_PORT,
    KIND_LABEL,
    NAMES_POD_PORT,
    NAMES_PORT,
    NamespaceDefaults,
)
from aiokt.wire.schema.loading import POD_PORT

GATEWAY_SELECTOR = f"{KIND_LABEL}=gateway"
SOURCE_SELECTOR = f"{KIND_LABEL}=source"
_OLD_ONE_FIRST = {"type": "Recreate"}  # a gateway of an earlier release holds no lock to wait on
_ONE_BY_ONE = {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": 1, "maxUnavailable": 0}}


def manifest(kind: str, namespace: str | None, name: str, labels: Object = LABELS, **body: Any) -> Object:
    metadata = {"name": name, **({"namespace": namespace} if namespace else {}), "labels": dict(labels)}
    return {"apiVersion": API_VERSIONS.get(kind, "v1"), "kind": kind, "metadata": metadata, **body}


def everything(plan: InstallPlan) -> list[Object]:
    home = plan.install_namespace
    enrolments = [
        item for name in sorted(plan.namespaces) for item in enrolment(home, name, plan.namespaces[name])
    ]
    return [own_namespace(home), *cluster_rights(home), *enrolments, *gateway(plan)]


def own_namespace(name: str) -> Object:
    return manifest("Namespace", None, name, {"pod-security.kubernetes.io/enforce": "restricted"})


def cluster_rights(install_namespace: str) -> list[Object]:
    return _granted(install_namespace, None, f"{GATEWAY_NAME}-{install_namespace}", cluster.CLUSTER_RULES)


def enrolment(
    install_namespace: str, namespace: str, defaults: NamespaceDefaults | None = None
) -> list[Object]:
    optional = cluster.optional_rules(defaults or NamespaceDefaults()).values()
    user_rules = [
        _rule("secrets", "get", DEFAULT_TOKEN),
        _rule("pods", "get list"),
        _rule("pods/exec pods/portforward", "get create"),
    ]
    return [
        *_granted(install_namespace, namespace, GATEWAY_NAME, [*cluster.NEEDED_RULES, *chain(*optional)]),
        manifest("Role", namespace, USER_ROLE, rules=user_rules),
    ]


def network_policy(install_namespace: str, namespace: str) -> Object:
    """Services' pods hear only the gateway and each other. Ranks meet on any port."""
    replicas = {"matchLabels": {KIND_LABEL: cluster.REPLICA_KIND}}
    gateways = {
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": install_namespace}},
        "podSelector": {"matchLabels": {KIND_LABEL: LABELS[KIND_LABEL]}},
    }
    ingress = [
        {"from": [gateways], "ports": [{"port": POD_PORT, "protocol": "TCP"}]},
        {"from": [{"podSelector": copy.deepcopy(replicas)}]},
    ]
    spec = {"podSelector": replicas, "policyTypes": ["Ingress"], "ingress": ingress}
    return manifest("NetworkPolicy", namespace, "aiokt-replicas", spec=spec)


def configuration(plan: InstallPlan) -> Object:
    return manifest("ConfigMap", plan.install_namespace, cluster.CONFIG_NAME, data=plan.config_data())


def account(install_namespace: str) -> Object:
    return manifest("ServiceAccount", install_namespace, GATEWAY_NAME)


def gateway(plan: InstallPlan, secret_version: str | None = None) -> list[Object]:
    """What goes into the install namespace. The Deployment is last, and a new `secret_version` rolls it."""
    home, options, scheme = plan.install_namespace, plan.gateway, plan.gateway.scheme
    user_rules = [
        _rule("services", "get", GATEWAY_NAME),
        _rule("services/proxy", "get", f"{scheme}:{GATEWAY_NAME}:{scheme}"),
        _rule("pods", "list"),
        _rule("pods/portforward", "get create"),
    ]
    code = sources(plan)
    deployment = {
        "replicas": options.count,
        "strategy": _ONE_BY_ONE if options.state_secret else _OLD_ONE_FIRST,
        "revisionHistoryLimit": 0,  # older source is deleted, so there is nothing to roll back to
        "selector": {"matchLabels": dict(LABELS)},
        "template": gateway_pod.template(options, names_of(code), secret_version),
    }
    service = {
        "selector": dict(LABELS),
        "ports": [
            {"name": scheme, "port": GATEWAY_PORT, "protocol": "TCP"},  # clients look at the first
            {"name": "http-names", "port": NAMES_PORT, "targetPort": NAMES_POD_PORT, "protocol": "TCP"},
        ],
    }
    return [
        account(home),
        *_granted(home, home, GATEWAY_NAME, cluster.GATEWAY_RULES),
        manifest("Role", home, USER_ROLE, rules=user_rules),
        _disruption_budget(home) if options.state_secret else _claim(plan),
        configuration(plan),
        *code,
        manifest("Service", home, GATEWAY_NAME, spec=service),
        manifest("Deployment", home, GATEWAY_NAME, spec=deployment),
    ]


def names_of(items: list[Object]) -> list[str]:
    return [item["metadata"]["name"] for item in items]


def _claim(plan: InstallPlan) -> Object:
    claim: Object = {
        "accessModes": ["ReadWriteOnce"],
        "resources": {"requests": {"storage": plan.gateway.storage}},
    }
    if plan.gateway.storage_class:
        claim["storageClassName"] = plan.gateway.storage_class
    return manifest("PersistentVolumeClaim", plan.install_namespace, GATEWAY_NAME, spec=claim)


def _disruption_budget(install_namespace: str) -> Object:
    budget = {
        "maxUnavailable": 1,
        "unhealthyPodEvictionPolicy": "AlwaysAllow",  # or gateways that cannot start would block every drain
        "selector": {"matchLabels": dict(LABELS)},
    }
    return manifest("PodDisruptionBudget", install_namespace, GATEWAY_NAME, spec=budget)


def _rule(resources: str, verbs: str, name: str | None = None) -> Object:
    rule = {"apiGroups": [""], "resources": resources.split(), "verbs": verbs.split()}
    return rule | {"resourceNames": [name]} if name else rule


def _granted(install_namespace: str, namespace: str | None, name: str, rules: list[Any]) -> list[Object]:
    """A role, and its binding to the gateway."""
    kind = "Role" if namespace else "ClusterRole"
    role = {"apiGroup": "rbac.authorization.k8s.io", "kind": kind, "name": name}
    subject = {"kind": "ServiceAccount", "name": GATEWAY_NAME, "namespace": install_namespace}
    return [
        manifest(kind, namespace, name, rules=rules),
        manifest(f"{kind}Binding", namespace, name, roleRef=role, subjects=[subject]),
    ]


def sources(plan: InstallPlan) -> list[Object]:
    """Named by content, so that new source makes a new pod."""
    if plan.gateway.image:
        return []
    namespace, parts = plan.install_namespace, source_parts(shared=bool(plan.gateway.state_secret))
    digest = hashlib.sha256(b"".join(parts)).hexdigest()[:12]
    contents: list[Object] = [{"data": {"bootstrap.py": bootstrap_script()}}]
    contents += [
        {"binaryData": {f"part-{n:03}": base64.b64encode(part).decode()}} for n, part in enumerate(parts)
    ]
    return [
        manifest("ConfigMap", namespace, f"aiokt-source-{digest}-{n}", {KIND_LABEL: "source"}, **content)
        for n, content in enumerate(contents)
    ]
