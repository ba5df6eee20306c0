"""Looking at the cluster from a test, as its administrator."""

import asyncio
import contextlib
import inspect

from aiokt._cluster.api import API_VERSIONS, path_of, path_to

# What `kubectl rollout restart` does.
RESTART = {"spec": {"template": {"metadata": {"annotations": {"kubectl.kubernetes.io/restartedAt": "now"}}}}}

# The gateway's Role as the first release made it. It must always be enough.
FIRST_ROLE = [
    {"apiGroups": [group], "resources": resources.split(), "verbs": verbs.split()}
    for group, resources, verbs in [
        ("apps", "deployments statefulsets", "list create patch delete"),
        ("", "pods", "list watch create patch delete"),
        ("", "services", "create patch delete"),
        ("", "secrets", "get list watch create patch update delete"),
        ("", "persistentvolumeclaims", "get list create delete"),
        ("", "events", "list watch"),
    ]
]


async def until(condition, seconds=90):
    """Gives the first true value of `condition()`. The cluster offers a test nothing simpler to wait on."""
    async with asyncio.timeout(seconds):
        while True:
            value = condition()
            if value := await value if inspect.isawaitable(value) else value:
                return value
            await asyncio.sleep(0.1)


def objects_of(installation, service, *kinds):
    api, selector = installation.api, f"aiokt.dev/service={service}"
    kinds = kinds or ("Deployment", "StatefulSet", "Pod", "Service", "Secret")
    return [
        item for kind in kinds for item in api.items(kind, installation.namespace, labelSelector=selector)
    ]


def delete_pod(installation, name):
    """With no grace period."""
    installation.api.delete(path_to("Pod", installation.namespace, name) + "?gracePeriodSeconds=0")


def log_of(installation, pod):
    api, meta = installation.api, pod["metadata"]
    place = path_to("Pod", meta["namespace"], meta["name"])
    return api._exchange(api.credentials.get(), "GET", f"{place}/log", None)[1].decode()


def edit(installation, kind, namespace, name, changes):
    """Set some fields of an object, as someone other than aiokt."""
    item = {"apiVersion": API_VERSIONS.get(kind, "v1"), "kind": kind, **changes}
    path = f"{path_to(kind, namespace, name)}?fieldManager=other&force=true"
    installation.api.request("PATCH", path, item, "application/apply-patch+yaml")


@contextlib.contextmanager
def existing(api, kind, namespace, name, **body):
    item = {"apiVersion": "v1", "kind": kind, "metadata": {"name": name, "namespace": namespace}}
    item["metadata"] |= body.pop("metadata", {})
    api.create(item | body)
    try:
        yield path_of(item)
    finally:
        api.delete(path_of(item))


def evict(installation, name, seconds=None):
    """As `kubectl drain` does. Gives whether the disruption budget allowed it."""
    options = {} if seconds is None else {"deleteOptions": {"gracePeriodSeconds": seconds}}
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}, **options}
    api, place = installation.api, path_to("Pod", installation.namespace, name) + "/eviction"
    status = api._send(api.credentials.get(), "POST", place, eviction, "application/json").status_code
    assert status in (201, 429)
    return status == 201
