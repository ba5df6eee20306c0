"""Replicas as pods of a Kubernetes cluster, for a gateway that runs in it."""

import os

from aiokt.wire.errors import KubernetesCredentialsError
from aiokt_gateway.backends.base import Backend
from aiokt_gateway.settings import GatewaySettings
from aiokt_gateway.tasks import Tasks


def create(settings: GatewaySettings, tasks: Tasks) -> Backend:
    if not {"POD_NAMESPACE", "KUBERNETES_SERVICE_HOST", "KUBERNETES_SERVICE_PORT"} <= os.environ.keys():
        raise KubernetesCredentialsError(
            "The kubernetes backend runs in a pod of the cluster, with POD_NAMESPACE set. "
            "`kt install` puts it there."
        )
    from aiokt_gateway.backends.kubernetes.api import KubernetesApi
    from aiokt_gateway.backends.kubernetes.backend import KubernetesBackend

    return KubernetesBackend(settings, KubernetesApi.in_cluster(), os.environ["POD_NAMESPACE"], tasks)
