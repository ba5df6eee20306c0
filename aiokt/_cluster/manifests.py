"""The Kubernetes objects of an installation, as a pure function of its plan. None holds a secret."""

import base64
import hashlib
from typing import Any

from aiokt._cluster.api import API_VERSIONS, Object
from aiokt._cluster.lookups import DEFAULT_TOKEN, USER_ROLE
from aiokt._cluster.plan import InstallPlan
from aiokt._cluster.source import bootstrap_script, source_parts
from aiokt.wire.schema import cluster
from aiokt.wire.schema.cluster import GATEWAY_NAME, GATEWAY_PORT, KIND_LABEL

GATEWAY_SELECTOR = f"{KIND_LABEL}=gateway"
SOURCE_SELECTOR = f"{KIND_LABEL}=source"
_LABELS = {KIND_LABEL: "gateway"}
_USER = 1000
_UNLIMITED = 10**9


def manifest(kind: str, namespace: str | None, name: str, labels: Object = _LABELS, **body: Any) -> Object:
    metadata = {"name": name, **({"namespace": namespace} if namespace else {}), "labels": dict(labels)}
    return {"apiVersion": API_VERSIONS.get(kind, "v1"), "kind": kind, "metadata": metadata, **body}


def everything(plan: InstallPlan) -> list[Object]:
    home = plan.install_namespace
    enrolments = [item for name in sorted(plan.namespaces) for item in enrolment(home, name)]
    return [own_namespace(home), *cluster_rights(home), *enrolments, *gateway(plan)]


def own_namespace(name: str) -> Object:
    return manifest("Namespace", None, name, {"pod-security.kubernetes.io/enforce": "restricted"})


def cluster_rights(install_namespace: str) -> list[Object]:
    return _granted(install_namespace, None, f"{GATEWAY_NAME}-{install_namespace}", cluster.CLUSTER_RULES)


def enrolment(install_namespace: str, namespace: str) -> list[Object]:
    user_rules = [
        _rule("secrets", "get", DEFAULT_TOKEN),
        _rule("pods", "get list"),
        _rule("pods/exec pods/portforward", "get create"),
    ]
    return [
        *_granted(install_namespace, namespace, GATEWAY_NAME, cluster.NAMESPACE_RULES),
        manifest("Role", namespace, USER_ROLE, rules=user_rules),
    ]


def configuration(plan: InstallPlan) -> Object:
    return manifest("ConfigMap", plan.install_namespace, cluster.CONFIG_NAME, data=plan.config_data())


def gateway(plan: InstallPlan) -> list[Object]:
    """What goes into the install namespace. The Deployment is last."""
    home, options = plan.install_namespace, plan.gateway
    scheme = "https" if options.tls_secret else "http"
    sources = [] if options.image else _sources(home)
    user_rules = [
        _rule("services", "get", GATEWAY_NAME),
        _rule("services/proxy", "get", f"{scheme}:{GATEWAY_NAME}:{scheme}"),
        _rule("pods", "list"),
        _rule("pods/portforward", "get create"),
    ]
    claim: Object = {
        "accessModes": ["ReadWriteOnce"],
        "resources": {"requests": {"storage": options.storage}},
    }
    if options.storage_class:
        claim["storageClassName"] = options.storage_class
    deployment = {
        "replicas": 1,
        "strategy": {"type": "Recreate"},  # a gateway of an earlier release holds no lock to wait on
        "revisionHistoryLimit": 0,  # older source is deleted, so there is nothing to roll back to
        "selector": {"matchLabels": dict(_LABELS)},
        "template": {"metadata": {"labels": dict(_LABELS)}, "spec": _pod(plan, scheme, sources)},
    }
    service = {
        "selector": dict(_LABELS),
        "ports": [{"name": scheme, "port": GATEWAY_PORT, "protocol": "TCP"}],
    }
    return [
        manifest("ServiceAccount", home, GATEWAY_NAME),
        *_granted(home, home, GATEWAY_NAME, cluster.GATEWAY_RULES),
        manifest("Role", home, USER_ROLE, rules=user_rules),
        manifest("PersistentVolumeClaim", home, GATEWAY_NAME, spec=claim),
        configuration(plan),
        *sources,
        manifest("Service", home, GATEWAY_NAME, spec=service),
        manifest("Deployment", home, GATEWAY_NAME, spec=deployment),
    ]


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


def _sources(namespace: str) -> list[Object]:
    """Named by content, so that new source makes a new pod."""
    parts = source_parts()
    digest = hashlib.sha256(b"".join(parts)).hexdigest()[:12]
    contents: list[Object] = [{"data": {"bootstrap.py": bootstrap_script()}}]
    contents += [
        {"binaryData": {f"part-{n:03}": base64.b64encode(part).decode()}} for n, part in enumerate(parts)
    ]
    return [
        manifest("ConfigMap", namespace, f"aiokt-source-{digest}-{n}", {KIND_LABEL: "source"}, **content)
        for n, content in enumerate(contents)
    ]


def _pod(plan: InstallPlan, scheme: str, sources: list[Object]) -> Object:
    options = plan.gateway
    volumes: dict[str, Object] = {
        "data": {"persistentVolumeClaim": {"claimName": GATEWAY_NAME}},
        "tmp": {"emptyDir": {}},
    }
    command = ["python", "-m", "aiokt_gateway"]
    if sources:
        command = ["python", "/source/bootstrap.py", "/data/runtime"]
        listed = [{"configMap": {"name": source["metadata"]["name"]}} for source in sources]
        volumes["source"] = {"projected": {"sources": listed}}
    arguments = f"--backend kubernetes --host 0.0.0.0 --port {GATEWAY_PORT} --data /data/gateway".split()
    if options.json_logs:
        arguments.append("--json-logs")
    if options.tls_secret:
        arguments += ["--tls-cert", "/tls/tls.crt", "--tls-key", "/tls/tls.key"]
        volumes["tls"] = {"secret": {"secretName": options.tls_secret, "defaultMode": 0o440}}
    env: list[Object] = [
        {"name": "POD_NAMESPACE", "valueFrom": {"fieldRef": {"fieldPath": "metadata.namespace"}}},
        {"name": "HOME", "value": "/tmp"},
    ]
    if options.package_index:
        env.append({"name": "PIP_INDEX_URL", "value": options.package_index.replace("$", "$$")})

    def probe(period: int, failures: int) -> Object:
        get = {"path": "/health", "port": GATEWAY_PORT, "scheme": scheme.upper()}
        return {"httpGet": get, "periodSeconds": period, "timeoutSeconds": 10, "failureThreshold": failures}

    container = {
        "name": "gateway",
        "image": options.image or options.base_image,
        "command": command,
        "args": arguments,
        "env": env,
        "ports": [{"name": scheme, "containerPort": GATEWAY_PORT, "protocol": "TCP"}],
        "resources": {"requests": {"cpu": "100m", "memory": "256Mi"}},
        "startupProbe": probe(1, _UNLIMITED),  # it may be waiting for another gateway to stop
        "readinessProbe": probe(1, 12),
        "livenessProbe": probe(10, 6),
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": [{"name": name, "mountPath": f"/{name}"} for name in volumes],
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
    }
    pull_secrets = [{"name": name} for name in options.pull_secrets]
    return {
        "serviceAccountName": GATEWAY_NAME,
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": 40,
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": _USER,
            "runAsGroup": _USER,
            "fsGroup": _USER,
            "fsGroupChangePolicy": "OnRootMismatch",
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        **({"imagePullSecrets": pull_secrets} if pull_secrets else {}),
        "containers": [container],
        "volumes": [{"name": name, **volume} for name, volume in volumes.items()],
    }
