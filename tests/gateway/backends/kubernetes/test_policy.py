"""What a pod may ask for only with the administrator's leave, or never."""

import pytest

from aiokt.wire.errors import AuthError
from aiokt.wire.schema.cluster import NamespaceDefaults
from aiokt.wire.schema.spec import SecretRef, VolumeRef
from aiokt_gateway.backends.kubernetes import policy
from support.groups import group, manifest, pod_template

TOKEN = "aiokt-token-admin"


def enforce(defaults=None, **options):
    defaults = defaults or NamespaceDefaults()
    policy.enforce(manifest(defaults, **options), group().service, defaults)


def in_container(**fields):
    return {"containers": [fields]}


@pytest.mark.parametrize(
    ("spec", "place"),
    [
        ({"hostNetwork": True}, "spec.hostNetwork"),
        ({"hostPID": True}, "spec.hostPID"),
        ({"hostIPC": True}, "spec.hostIPC"),
        ({"volumes": [{"name": "v", "hostPath": {"path": "/data"}}]}, "hostPath"),
        ({"volumes": [{"name": "aiokt", "nfs": {"server": "s", "path": "/"}}]}, "nfs"),
        ({"securityContext": {"seccompProfile": {"type": "Unconfined"}}}, "seccompProfile"),
        ({"securityContext": {"seLinuxOptions": {"type": "spc_t"}}}, "seLinuxOptions"),
        ({"initContainers": [{"name": "i", "securityContext": {"privileged": True}}]}, "initContainers"),
        (in_container(securityContext={"privileged": True}), "privileged"),
        (in_container(securityContext={"capabilities": {"add": ["SYS_ADMIN"]}}), "capabilities"),
        (in_container(securityContext={"procMount": "Unmasked"}), "procMount"),
        (in_container(ports=[{"containerPort": 80, "hostPort": 80}]), "hostPort"),
        (in_container(livenessProbe={"httpGet": {"host": "elsewhere"}}), "httpGet"),
    ],
)
def test_access_to_the_node_needs_the_administrator(spec, place):
    with pytest.raises(AuthError, match=f"{place}.*allow_host_access") as refused:
        enforce(service_template=pod_template(**spec))
    assert refused.value.status_code == 403
    enforce(NamespaceDefaults(allow_host_access=True), service_template=pod_template(**spec))


@pytest.mark.parametrize(
    ("options", "account"),
    [
        ({"service_account_name": "trainer"}, "trainer"),
        ({"service_template": pod_template(serviceAccount="trainer")}, "trainer"),
        ({"service_template": pod_template(automountServiceAccountToken=True)}, "default"),
        ({"service_template": pod_template(automountServiceAccountToken=None)}, "default"),
        (
            {
                "service_template": pod_template(
                    volumes=[
                        {"name": "t", "projected": {"sources": [{"serviceAccountToken": {"path": "t"}}]}}
                    ]
                )
            },
            "default",
        ),
    ],
)
def test_a_service_account_must_be_listed(options, account):
    with pytest.raises(AuthError, match=f"service account '{account}'"):
        enforce(NamespaceDefaults(service_accounts=["other"], allow_host_access=True), **options)
    enforce(NamespaceDefaults(service_accounts=[account]), **options)


@pytest.mark.parametrize(
    "spec",
    [
        in_container(envFrom=[{"secretRef": {"name": TOKEN}}]),
        in_container(env=[{"name": "A", "valueFrom": {"secretKeyRef": {"name": "aiokt-record-model"}}}]),
        {"volumes": [{"name": "v", "secret": {"secretName": "aiokt-credential-neighbour"}}]},
        {"volumes": [{"name": "v", "projected": {"sources": [{"secret": {"name": TOKEN}}]}}]},
        {"volumes": [{"name": "v", "csi": {"nodePublishSecretRef": {"name": TOKEN}}}]},
        {"imagePullSecrets": [{"name": TOKEN}]},
    ],
)
def test_our_own_secrets_are_never_allowed(spec):
    with pytest.raises(AuthError, match="is aiokt's own"):
        enforce(NamespaceDefaults(allow_host_access=True), service_template=pod_template(**spec))


def test_ordinary_pods_pass():
    enforce(
        secrets=(SecretRef("keys"), SecretRef("files", mount_path="~/.aws")),
        volumes=(VolumeRef("data", "/data"),),
        node_selector={"privileged": "yes", "secret": TOKEN},
        env={"hostNetwork": "true"},
        service_template=pod_template(hostNetwork=False, securityContext={"runAsUser": 0}),
    )


def test_the_administrators_own_security_context_passes():
    enforce(NamespaceDefaults(security_context={"seLinuxOptions": {"type": "custom_t"}}))
