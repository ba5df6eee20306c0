"""Replicas as pods of a Kubernetes cluster, for a gateway that runs in it."""

import asyncio
import importlib
import os

from aiokt.wire.errors import KubernetesCredentialsError
from aiokt_gateway.backends.base import Backend
from aiokt_gateway.settings import GatewaySettings
from aiokt_gateway.tasks import Tasks


async def create(settings: GatewaySettings, tasks: Tasks) -> Backend:
    if not (namespace := os.environ.get("POD_NAMESPACE")) or "KUBERNETES_SERVICE_HOST" not in os.environ:
        raise KubernetesCredentialsError(
            "The kubernetes backend runs in a pod of the cluster, with POD_NAMESPACE set. "
            "`kt install` puts it there."
        )
    await asyncio.to_thread(importlib.import_module, "kubernetes_asyncio")  # It takes about a second.
    from aiokt_gateway.backends.kubernetes.api import KubernetesApi
    from aiokt_gateway.backends.kubernetes.backend import KubernetesBackend

    return KubernetesBackend(settings, KubernetesApi.in_cluster(), namespace, tasks)
