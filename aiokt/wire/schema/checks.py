"""Whether a spec makes sense. The client checks early, and the gateway again since it trusts no client."""

import json
import posixpath
import re
import typing
from typing import Any

from aiokt.wire.schema import rules
from aiokt.wire.schema.keys import normal_key
from aiokt.wire.schema.rates import parse_rate
from aiokt.wire.schema.routes import check_routes
from aiokt.wire.schema.rules import check_amount, check_choice, check_count, check_digest, check_name, require
from aiokt.wire.schema.spec import Autoscaling, Code, Distribution, ImageSpec, PodSpec, ServiceSpec, Serving
from aiokt.wire.signatures import annotations_of

__all__ = ["MAX_REPLICAS", "check_image", "check_name", "check_spec"]

MAX_REPLICAS = 1000
MAX_PROCESSES = 256  # in one replica
MAX_STEPS = 200
MAX_MOUNTS = 32
SERIALIZATIONS = ("msgpack", "json", "pickle")
_MAX_CALLS = 1_000_000
_MAX_ANNOTATION_BYTES = 200_000
_MAX_TEMPLATE_DEPTH = 100
_BUCKET_URL = re.compile(r"(s3|gs|az)://[a-zA-Z0-9][a-zA-Z0-9_.-]*(/[^?]*)?")
_TOLERATION_KEYS = ("key", "operator", "value", "effect", "tolerationSeconds")


def check_spec(spec: ServiceSpec) -> None:
    """Raise a ValueError that names the option at fault."""
    _check_code(spec.code)
    _check_hardware(spec.pod)
    _check_placement(spec.pod)
    _check_contents(spec.pod)
    _check_serving(spec.serving)
    _check_pace(spec.serving)
    _check_mounts(spec)
    require(
        spec.pod.spot or not spec.serving.min_on_demand,
        "min_on_demand needs Compute(spot=True): without it, no replica is kept to spot nodes",
    )
    require(
        not spec.serving.routes or spec.code.target.kind != "pool", "a pool has nothing to serve at routes"
    )
    require(
        not spec.keep_state or spec.code.target.kind == "cls",
        "keep_state keeps the instance of a class, so only kt.cls takes it. Try serving(preload=...)",
    )
    require(
        not spec.serving.preload or spec.code.target.kind != "app",
        "preload cannot go with a command, which runs in a process of its own",
    )
    require(
        not spec.needs_reports or spec.code.target.kind not in ("app", "pool"),
        "'reported' needs kt.report, which neither a command nor a pool's function can reach. "
        "Use kt.fn, kt.cls or kt.asgi",
    )
    if spec.distribution:
        require(
            not spec.autoscaling, "autoscale cannot go with distribute: a gang has a fixed number of workers"
        )
        require(
            spec.serving.update != "canary",
            'update="canary" cannot go with distribute: a gang changes as a whole',
        )
        require(
            (spec.serving.max_surge, spec.serving.max_unavailable) == (None, None),
            "max_surge and max_unavailable cannot go with distribute: a gang changes as a whole. "
            'With update="recreate" the old one goes first',
        )
        require(
            not spec.serving.min_on_demand,
            "min_on_demand cannot go with distribute: a gang is lost with any of its pods",
        )
        require(spec.serving.num_proc == 1, "with distribute, give num_proc there and not to serving")
        require(
            spec.serving.balance == "least_load",
            "balance cannot go with distribute: every pod gets each call",
        )
        require(
            spec.code.target.kind in ("fn", "cls"),
            "distribute is for kt.fn and kt.cls, not for apps or pools",
        )
        _check_distribution(spec.distribution)
    if spec.autoscaling:
        _check_autoscaling(spec.autoscaling, spec.pod)
    check_count(spec.replicas, "replicas", 0, MAX_REPLICAS)
    check_amount(spec.launch_timeout, "launch_timeout")
    check_amount(spec.inactivity_ttl, "inactivity_ttl")
    for name in spec.allowed_serialization:
        check_choice(name, "each of allowed_serialization", SERIALIZATIONS)
    check_choice(spec.serialization, "serialization", spec.allowed_serialization)
    require(
        spec.serving.auth or "pickle" not in spec.allowed_serialization,
        "auth=False cannot go with pickle, which would let anyone run code in the service",
    )
    for digest in spec.blobs():
        check_digest(digest)


def check_image(image: ImageSpec) -> None:
    if image.image_id is not None:
        is_reference = re.fullmatch(r"\w[\w./:@+-]{0,511}", image.image_id, re.ASCII)
        require(is_reference, f"image_id must be such as 'python:3.12-slim', not {image.image_id!r:.100}")
    is_version = image.python is None or re.fullmatch(r"3\.\d{1,2}", image.python, re.ASCII)
    require(is_version, f"the image's python must be such as '3.12', not {image.python!r:.100}")
    for what, text in (("python_path", image.python_path), ("install_cmd", image.install_cmd)):
        require(text is None or (text.strip() and text.isprintable()), f"{what} must be one line of text")
    require(len(image.steps) <= MAX_STEPS, f"an image has at most {MAX_STEPS} steps")
    for step in image.steps:
        require(all(map(rules.is_text, step.arguments)), f"a {step.kind} step must be UTF-8 text with no NUL")
        for name, value in step.env.items():
            rules.check_variable(name, value, "set_env_vars")
        if step.kind in ("pip", "bash"):
            is_whole = step.arguments and all(map(str.strip, step.arguments))
            require(
                is_whole, f"{'pip_install' if step.kind == 'pip' else 'run_bash'} was given nothing to do"
            )
        elif step.kind != "env":
            check_digest(step.manifest)
            for path in filter(None, (step.destination, *step.arguments)):
                rules.check_path(f"/{path}/file", "dest")


def _check_options(options: object, *names: str) -> None:
    """Fields whose annotation lists their values."""
    for name in names:
        choices = typing.get_args(annotations_of(type(options))[name])
        flat = [value for choice in choices for value in typing.get_args(choice) or (choice,)]
        check_choice(getattr(options, name), name, [None if each is type(None) else each for each in flat])


def _check_code(code: Code) -> None:
    target = code.target
    check_count(target.port, "port", 1, 65535)
    require(all(map(rules.is_text, target.command)), "the command must be UTF-8 text with no NUL")
    if target.script is not None:
        is_inside = not target.script.startswith("/") and ".." not in target.script.split("/")
        require(is_inside, f"the script {target.script!r:.200} must be inside its project")


def _check_hardware(pod: PodSpec) -> None:
    if pod.cpus is not None:
        rules.check_cores(pod.cpus, "cpus")
    for what in ("memory", "disk_size", "gpu_memory", "shared_memory_limit"):
        if (size := getattr(pod, what)) is not None:
            rules.check_size(size, what)
    check_count(pod.gpus, "gpus", 0, MAX_PROCESSES)
    if pod.gpu_fraction is not None:
        require(
            0 < pod.gpu_fraction < 1, f"a fraction of gpus must be between 0 and 1, not {pod.gpu_fraction}"
        )
        require(not pod.gpu_memory, "gpu_memory and a fraction of gpus both share a GPU: give only one")
    if pod.gpu_memory or pod.gpu_fraction:
        require(pod.gpus == 1, f"gpu_memory is a share of one GPU, and cannot go with gpus={pod.gpus}")
    require(pod.gpus or not pod.gpu_types, "gpu_type cannot go with gpus=0")
    require(
        not (pod.gpus and pod.gpu_anti_affinity), "gpu_anti_affinity avoids GPU nodes, so cannot go with gpus"
    )
    for gpu_type in pod.gpu_types:
        require(gpu_type, "gpu_type must not be empty")
        rules.check_label_value(gpu_type, "gpu_type")


def _check_placement(pod: PodSpec) -> None:
    for what, labels in (("labels", pod.labels), ("node_selector", pod.node_selector)):
        for key, value in labels.items():
            rules.check_label_key(key, f"a key of {what}")
            rules.check_label_value(value, f"{what}[{key!r}]")
    for key, value in pod.annotations.items():
        rules.check_label_key(key, "a key of annotations")
        require(rules.is_text(value), f"annotations[{key!r}] must be UTF-8 text with no NUL")
    size = sum(len(f"{key}{value}".encode()) for key, value in pod.annotations.items())
    require(size <= _MAX_ANNOTATION_BYTES, f"annotations may take {_MAX_ANNOTATION_BYTES:,} bytes at most")
    for what in ("priority_class_name", "scheduler_name", "service_account_name", "queue"):
        if (name := getattr(pod, what)) is not None:
            rules.check_object_name(name, what)
    rules.check_label_value(pod.queue or "", "queue")
    for toleration in pod.tolerations:
        _check_toleration(toleration)
    _check_template(pod.service_template)


def _check_template(template: dict[str, Any]) -> None:
    try:
        json.dumps(template, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"service_template must be plain data, as in a manifest: {error}") from None
    level: list[Any] = [template]
    for _ in range(_MAX_TEMPLATE_DEPTH):
        held = (each.values() if isinstance(each, dict) else each for each in level)
        level = [value for values in held for value in values if isinstance(value, dict | list | tuple)]
    require(not level, f"service_template may be nested at most {_MAX_TEMPLATE_DEPTH} levels deep")


def _check_toleration(toleration: dict[str, Any]) -> None:
    for key in toleration:
        check_choice(key, "a key in tolerations", _TOLERATION_KEYS)
    operator = toleration.get("operator", "Equal")
    check_choice(operator, "an operator in tolerations", ("Equal", "Exists"))
    effects = ("NoSchedule", "PreferNoSchedule", "NoExecute", "")
    check_choice(toleration.get("effect", ""), "an effect in tolerations", effects)
    check_count(toleration.get("tolerationSeconds"), "tolerationSeconds in tolerations", 0, 2**31)
    rules.check_label_value(toleration.get("value", ""), "a value in tolerations")
    if operator == "Exists":
        require(not toleration.get("value"), "in tolerations, the operator 'Exists' takes no value")
    if operator == "Equal" or toleration.get("key") not in (None, ""):
        rules.check_label_key(toleration.get("key"), "the 'key' in tolerations")


def _check_contents(pod: PodSpec) -> None:
    check_image(pod.image)
    _check_options(pod, "image_pull_policy")
    if pod.working_dir is not None:
        rules.check_path(pod.working_dir, "working_dir")
    for name, value in pod.env.items():
        rules.check_variable(name, value, "env_vars")
    mounted: dict[str, str] = {}
    for what, references, starts in (("secrets", pod.secrets, ("/", "~/")), ("volumes", pod.volumes, ("/",))):
        names = [reference.name for reference in references]
        for reference in references:
            check_name(name := reference.name, f"a name in {what}")
            require(names.count(name) == 1, f"{what} lists {name!r} twice")
            if reference.mount_path is not None:
                rules.check_path(reference.mount_path, f"the mount_path of {name!r}", starts=starts)
                path = posixpath.normpath(reference.mount_path)
                require(
                    path not in mounted,
                    f"{mounted.get(path)!r} and {name!r} have the same mount_path, {path}",
                )
                mounted[path] = name


def _check_mounts(spec: ServiceSpec) -> None:
    require(len(spec.mounts) <= MAX_MOUNTS, f"a service has at most {MAX_MOUNTS} mounts")
    require(
        not (spec.mounts and spec.pod.working_dir),
        "mounts cannot go with working_dir, which a pod's old and new workers would share",
    )
    for mount in spec.mounts:
        path = mount.path
        require(
            path.isprintable() and path[:1] != "~" and {"", ".", ".."}.isdisjoint(path.split("/")),
            "a path in mounts must be relative to the workers' directory, with no '..', "
            f"such as 'weights', not {path!r:.200}",
        )
        for other in spec.mounts:
            is_apart = other is mount or not f"{other.path}/".startswith(f"{path}/")
            require(is_apart, f"in mounts, {other.path!r} would lie within {path!r}")
        is_named = rules.is_text(mount.source) and normal_key(mount.source, may_be_empty=True)
        require(is_named, f"mounts[{path!r}] must name a key, such as 'models/v3', or a bucket's URL")
        require(  # not shown, since a password may have been put in it
            not mount.is_bucket or _BUCKET_URL.fullmatch(mount.source),
            f"the URL in mounts[{path!r}] must be s3://BUCKET, gs://BUCKET or az://CONTAINER, and may "
            "have a /PATH. The endpoint and the keys go in the provider's own variables",
        )


def _check_serving(serving: Serving) -> None:
    check_count(serving.concurrency, "concurrency", 1, _MAX_CALLS)
    require(serving.num_proc is not None, "num_proc must be a whole number, not None")
    check_count(serving.num_proc, "num_proc", 1, MAX_PROCESSES)
    check_count(serving.max_queued, "max_queued", 0, _MAX_CALLS)
    check_amount(serving.drain_timeout, "drain_timeout", zero=True)
    check_amount(serving.cancel_grace, "cancel_grace", zero=True)
    check_amount(serving.canary_interval, "canary_interval", zero=True)
    require(serving.canary_calls is not None, "canary_calls must be a whole number, not None")
    check_count(serving.canary_calls, "canary_calls", 1, _MAX_CALLS)
    steps = serving.canary_interval, serving.canary_calls
    require(
        serving.update == "canary" or steps == (Serving.canary_interval, Serving.canary_calls),
        'canary_interval and canary_calls need update="canary"',
    )
    if serving.rate_limit is not None:
        parse_rate(serving.rate_limit)
    check_routes(serving.routes)
    for name in serving.preload:
        is_module = all(part.isidentifier() for part in name.split("."))
        require(is_module, f"preload takes modules as `import` names them, such as 'torch', not {name!r}")
    _check_options(serving, "balance", "update", "token_scope")


def _check_pace(serving: Serving) -> None:
    limits = {"max_surge": serving.max_surge, "max_unavailable": serving.max_unavailable}
    for what, limit in limits.items():
        if isinstance(limit, str):
            is_share = re.fullmatch(r"(100|[1-9]?[0-9])%", limit)
            require(is_share, f"{what} must be a count, or a share such as '25%', not {limit!r:.100}")
        else:
            check_count(limit, what, 0, MAX_REPLICAS)
        require(limit is None or serving.update == "rolling", f'{what} needs update="rolling"')
    require(
        not {*limits.values()} <= {0, "0%"},
        "max_surge and max_unavailable cannot both be 0: no pod could ever be replaced",
    )
    require(serving.min_on_demand is not None, "min_on_demand must be a whole number, not None")
    check_count(serving.min_on_demand, "min_on_demand", 0, MAX_REPLICAS)


def _check_autoscaling(scaling: Autoscaling, pod: PodSpec) -> None:
    check_count(scaling.min_scale, "min_scale", 0, MAX_REPLICAS)
    check_count(scaling.max_scale, "max_scale", 1, MAX_REPLICAS)
    most = scaling.max_scale or MAX_REPLICAS
    require(scaling.min_scale <= most, f"min_scale={scaling.min_scale} is above max_scale={most}")
    check_count(scaling.initial_scale, "initial_scale", scaling.min_scale, most)
    _check_options(scaling, "metric")
    check_amount(scaling.window, "window")
    check_amount(scaling.scale_down_delay, "scale_down_delay", zero=True)
    check_amount(scaling.scale_to_zero_retention, "scale_to_zero_pod_retention_period", zero=True)
    check_amount(percent := scaling.target_utilization, "target_utilization")
    require(1 <= percent <= 100, f"target_utilization is a percentage from 1 to 100, not {percent}")
    require(
        scaling.metric != "reported" or scaling.target is not None,
        "metric='reported' needs a target: the load that each replica should report, such as target=0.8",
    )
    if not isinstance(scaling.target, dict):
        check_amount(scaling.target, "target")
        return
    require(
        scaling.metric in ("concurrency", "rps"), "a target per GPU type needs metric 'concurrency' or 'rps'"
    )
    require(scaling.target, "target must name at least one GPU type")
    for gpu_type, target in scaling.target.items():
        rules.check_label_value(gpu_type, "a GPU type in target")
        check_amount(0 if target is None else target, f"target[{gpu_type!r}]")
    named = {gpu_type.lower() for gpu_type in scaling.target}
    for gpu_type in pod.gpu_types:
        require(gpu_type.lower() in named, f"target gives no value for the gpu_type {gpu_type!r}")


def _check_distribution(gang: Distribution) -> None:
    check_count(gang.workers, "workers", 1, MAX_REPLICAS)
    check_count(gang.num_proc, "num_proc", 1, MAX_PROCESSES)
    require(
        gang.kind != "ray" or gang.num_proc == 1,
        "num_proc must be 1 with ray, which starts its own processes",
    )
    require(
        gang.kind != "ray" or not gang.monitor_members,
        "monitor_members cannot go with ray, which watches its own nodes",
    )
    check_count(gang.port, "port", 1, 65535)
    require(
        gang.kind != "spmd" or gang.port is None, "port is where a framework's ranks meet, and spmd has none"
    )
    check_count(gang.quorum_workers, "quorum_workers", 1, gang.workers)
    check_amount(gang.quorum_timeout, "quorum_timeout", zero=True)
