"""Groups for the Kubernetes backend, and their manifests."""

from aiokt.wire.schema.cluster import NamespaceDefaults
from aiokt.wire.schema.spec import Code, Distribution, PodSpec, ServiceSpec, Serving, Target
from aiokt_gateway.backends.base import Group
from aiokt_gateway.backends.kubernetes import templates
from aiokt_gateway.service_key import ServiceKey


def group(name="model", namespace="team", *, gang=False, workers=2, drain_timeout=300, **pod):
    spec = ServiceSpec(
        Code(Target("fn", "f")),
        PodSpec(**pod),
        serving=Serving(drain_timeout=drain_timeout),
        distribution=Distribution("spmd", workers) if gang else None,
    )
    return Group(ServiceKey(namespace, name), f"{name}-0123abcd", spec, "c0ffee-credential")


def manifest(defaults=None, nodes=(), secret_variables=(), workload=None, **options):
    site = templates.TemplateContext(
        "gateway:8080", defaults or NamespaceDefaults(), (), nodes, secret_variables
    )
    return templates.workload(group(**options), 2, site, workload)


def pod_template(**spec):
    """A service_template that sets these fields of the pod."""
    return {"spec": {"template": {"spec": spec}}}
