"""Values that name aiokt's own classes and functions, made only from what every release has."""

import aiokt as kt


def records():
    """What msgpack can carry."""
    replica = kt.ReplicaStatus("a-1", "ready", ranks=(0, 1))
    return {
        "line": kt.LogLine("text", "a-1", 1.5, 0),
        "status": kt.ServiceStatus("a", "default", "ready", 1, replicas=(replica,)),
    }


def compute():
    return (
        kt.Compute(
            cpus=1,
            image=kt.Image().pip_install(["numpy"]),
            secrets=[kt.Secret("keys")],
            volumes=[kt.Volume("data", "1Gi")],
        )
        .serving(concurrency=2)
        .autoscale(max_scale=3)
    )


def names():
    """Every public class and function."""
    found = {name: getattr(kt, name) for name in kt.__all__}
    return {name: value for name, value in found.items() if callable(value)}
