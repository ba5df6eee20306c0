"""The pods that run the gateway's code."""

from aiokt._cluster.api import Object
from aiokt._cluster.plan import GatewayOptions
from aiokt.wire.schema.cluster import GATEWAY_NAME, GATEWAY_PORT, KIND_LABEL, NAMES_POD_PORT

LABELS = {KIND_LABEL: "gateway"}
CONTAINER = "gateway"
_USER = 1000
_UNLIMITED = 10**9
_CLAIM = {"persistentVolumeClaim": {"claimName": GATEWAY_NAME}}
_FIELDS = {"POD_NAMESPACE": "metadata.namespace", "POD_NAME": "metadata.name", "POD_IP": "status.podIP"}


def template(options: GatewayOptions, sources: list[str], secret_version: str | None) -> Object:
    """A gateway's. `sources` names the ConfigMaps that hold its code."""
    arguments = f"--backend kubernetes --host 0.0.0.0 --port {GATEWAY_PORT} --data /data/gateway".split()
    volumes: dict[str, Object] = {}
    if options.state_secret:
        arguments.append("--shared")
    if options.otlp_endpoint:
        arguments += ["--otlp-endpoint", options.otlp_endpoint.replace("$", "$$")]
        arguments += ["--trace-ratio", options.trace_ratio] if options.trace_ratio else []
    if options.json_logs:
        arguments.append("--json-logs")
    if options.access_log:
        arguments.append("--access-log")
    if options.data_quota:
        arguments += ["--data-quota", options.data_quota]
    if options.trusted_proxies:
        arguments += ["--trusted-proxies", ",".join(options.trusted_proxies)]
    if options.tls_secret:
        arguments += ["--tls-cert", "/tls/tls.crt", "--tls-key", "/tls/tls.key"]
        volumes["tls"] = {"secret": {"secretName": options.tls_secret, "defaultMode": 0o440}}

    def probe(period: int, failures: int, timeout: int = 10) -> Object:
        get = {"path": "/health", "port": GATEWAY_PORT, "scheme": options.scheme.upper()}
        timing = {"periodSeconds": period, "timeoutSeconds": timeout, "failureThreshold": failures}
        return {"httpGet": get, **timing}

    spec = _spec(options, sources, "aiokt_gateway", arguments, volumes)
    spec["containers"][0] |= {
        "ports": [
            {"name": options.scheme, "containerPort": GATEWAY_PORT, "protocol": "TCP"},
            {"name": "http-names", "containerPort": NAMES_POD_PORT, "protocol": "TCP"},
        ],
        "startupProbe": probe(1, _UNLIMITED),  # it may be waiting for another gateway to stop
        # Where others can answer, one that is frozen soon leaves the Service.
        "readinessProbe": probe(1, 2, timeout=2) if options.state_secret else probe(1, 12),
        "livenessProbe": probe(10, 6),
    }
    if not options.state_secret:
        return {"metadata": {"labels": dict(LABELS)}, "spec": spec}
    annotations = {"cluster-autoscaler.kubernetes.io/safe-to-evict": "true"}  # its directories are caches
    if secret_version:
        annotations["aiokt.dev/state-secret-version"] = secret_version
    metadata = {"labels": dict(LABELS), "annotations": annotations}
    return {"metadata": metadata, "spec": spec | {"affinity": _apart()}}


def preparation(options: GatewayOptions, sources: list[str], arguments: list[str], *, move: bool) -> Object:
    """The spec of a pod that runs once, where a gateway could and with all that a gateway would have."""
    if move:
        arguments = [*arguments, "--move", "/volume/gateway"]
    spec = _spec(options, sources, "aiokt_gateway.prepare", arguments, {"volume": _CLAIM} if move else {})
    return spec | {"restartPolicy": "Never"}


def mounted_sources(spec: Object) -> set[str]:
    listed = [
        each for volume in spec.get("volumes", ()) for each in volume.get("projected", {}).get("sources", ())
    ]
    return {each["configMap"]["name"] for each in listed if "configMap" in each}


def mounts_claim(spec: Object) -> bool:
    return any("persistentVolumeClaim" in volume for volume in spec["volumes"])


def is_shared(spec: Object) -> bool:
    return any("--shared" in container.get("args", ()) for container in spec["containers"])


def _apart() -> Object:
    """Not by topologySpreadConstraints, which disregard every node that has no zone."""
    terms = [
        {
            "weight": weight,
            "podAffinityTerm": {"topologyKey": key, "labelSelector": {"matchLabels": dict(LABELS)}},
        }
        for key, weight in (("kubernetes.io/hostname", 100), ("topology.kubernetes.io/zone", 50))
    ]
    return {"podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": terms}}


def _spec(
    options: GatewayOptions, sources: list[str], module: str, arguments: list[str], more: dict[str, Object]
) -> Object:
    volumes: dict[str, Object] = {
        "data": {"emptyDir": {}} if options.state_secret else _CLAIM,
        "tmp": {"emptyDir": {}},
    }
    command = ["python", "-m", module]
    if sources:
        command = ["python", "/source/bootstrap.py", "/data/runtime", module]
        volumes["source"] = {"projected": {"sources": [{"configMap": {"name": name}} for name in sources]}}
    volumes |= more
    fields = _FIELDS if options.state_secret else ["POD_NAMESPACE"]
    env: list[Object] = [
        *({"name": name, "valueFrom": {"fieldRef": {"fieldPath": _FIELDS[name]}}} for name in fields),
        {"name": "HOME", "value": "/tmp"},
    ]
    if options.package_index:
        env.append({"name": "PIP_INDEX_URL", "value": options.package_index.replace("$", "$$")})
    container = {
        "name": CONTAINER,
        "image": options.image or options.base_image,
        "command": command,
        "args": arguments,
        "env": env,
        **({"envFrom": [{"secretRef": {"name": options.state_secret}}]} if options.state_secret else {}),
        "resources": options.resources(),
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
        **options.scheduling(),
        "containers": [container],
        "volumes": [{"name": name, **volume} for name, volume in volumes.items()],
    }
