"""Setting a cluster up and choosing it: install, uninstall, connect and check."""

import contextlib
import os
import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

from aiokt._config import config
from aiokt.cli import options, output
from aiokt.wire.errors import Error

if TYPE_CHECKING:
    from aiokt._cluster.api import ClusterApi


def register(app: typer.Typer) -> None:
    add = options.add_command
    shown = "kt install -n team-a -n team-b", "kt install --gateways 3 --state-secret state"
    add(app, "install", install, "kt install", *shown, "kt install -n ml --print")
    add(app, "uninstall", uninstall, "kt uninstall", "kt uninstall -n team-b")
    add(app, "connect", connect, "kt connect --context prod -n ml", "kt connect --url https://kt.example.com")
    add(app, "check", check, "kt check")


def _setting(key: str, flag: str, help: str) -> Any:
    """An option that stands for a setting, and is saved with it once the command has worked."""
    return typer.Option(flag, help=help, callback=lambda value: value and config.set(key, value))


def _names(flag: str, help: str) -> Any:
    return typer.Option(flag, metavar="NAME", help=f"{help} Can be repeated.")


def _value(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=help)


Kubeconfig = Annotated[str | None, _setting("kubeconfig", "--kubeconfig", "In place of $KUBECONFIG.")]
KubeContext = Annotated[str | None, _setting("kube_context", "--context", "The kube context to use.")]
InstallNamespace = Annotated[
    str | None, _setting("install_namespace", "--install-namespace", "The gateway's own; 'aiokt' by default.")
]


def install(
    namespaces: Annotated[
        list[str] | None, typer.Option("-n", "--namespace", help="Enrol it for services. Can be repeated.")
    ] = None,
    pull_secrets: Annotated[list[str] | None, _names("--pull-secret", "For their pods' images.")] = None,
    package_index: Annotated[str | None, typer.Option(metavar="URL", help="For their pods' pip.")] = None,
    security_context: Annotated[
        str | None, typer.Option(metavar="JSON", help="Their pods' securityContext, in place of ours.")
    ] = None,
    service_accounts: Annotated[
        list[str] | None, _names("--service-account", "Their pods may use it.")
    ] = None,
    host_access: Annotated[bool | None, typer.Option(help="Let their pods be privileged.")] = None,
    hosts: Annotated[list[str] | None, _names("--host", "Its services' routes may have it.")] = None,
    queue_system: Annotated[str | None, _value("kai|kueue", "Whose queue a service's `queue` names.")] = None,
    image: Annotated[str | None, typer.Option(help="An image built from gateway/Dockerfile.")] = None,
    base_image: Annotated[str | None, typer.Option(help="Without --image: one with Python and pip.")] = None,
    gateway_index: Annotated[str | None, typer.Option(metavar="URL", help="For the gateway's pip.")] = None,
    gateway_pull_secrets: Annotated[
        list[str] | None, _names("--gateway-pull-secret", "For its image.")
    ] = None,
    tls_secret: Annotated[
        str | None, typer.Option(metavar="NAME", help="Serve TLS from this Secret.")
    ] = None,
    storage: Annotated[str | None, typer.Option(help="The size of the gateway's volume; 10Gi.")] = None,
    storage_class: Annotated[str | None, typer.Option(help="Its storage class.")] = None,
    data_quota: Annotated[
        str | None,
        _value("SIZE", "The data that each namespace may store; half the volume, or 1Ti of a bucket."),
    ] = None,
    json_logs: Annotated[bool | None, typer.Option(help="Have it log one JSON object a line.")] = None,
    access_log: Annotated[bool | None, typer.Option(help="Have it log each HTTP request.")] = None,
    trusted_proxy: Annotated[
        list[str] | None, _value("NETWORK", "Believe the X-Forwarded-* headers from there. Can be repeated.")
    ] = None,
    otlp_endpoint: Annotated[
        str | None, _value("URL", "An OpenTelemetry collector, for the spans of HTTP requests.")
    ] = None,
    trace_ratio: Annotated[
        str | None, _value("RATIO", "Of the requests with no traceparent, the share to trace; 1.")
    ] = None,
    gateways: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="How many; more than one needs --state-secret.")
    ] = None,
    state_secret: Annotated[
        str | None, _value("NAME", "A Secret that names a database and a bucket, in place of the volume.")
    ] = None,
    gateway_cpus: Annotated[str | None, _value("CORES", "What each gateway requests; 100m.")] = None,
    gateway_memory: Annotated[str | None, _value("SIZE", "What each gateway requests; 256Mi.")] = None,
    gateway_memory_limit: Annotated[str | None, _value("SIZE", "The most that each may use.")] = None,
    gateway_node_selector: Annotated[
        list[str] | None, _value("KEY=VALUE", "A label that their nodes must have. Can be repeated.")
    ] = None,
    gateway_toleration: Annotated[
        list[str] | None, _value("KEY[=VALUE][:EFFECT]", "A taint that they tolerate. Can be repeated.")
    ] = None,
    gateway_priority_class: Annotated[str | None, _value("NAME", "Their PriorityClass.")] = None,
    print_only: Annotated[bool, typer.Option("--print", help="Print the manifests; change nothing.")] = False,
    print_policies: Annotated[
        bool, typer.Option("--print-network-policies", help="Print optional NetworkPolicies; change nothing.")
    ] = False,
    wait: Annotated[bool, typer.Option(help="Wait until the gateway answers.")] = True,
    timeout: Annotated[float, typer.Option(min=0, help="For this many seconds.")] = 600,
    install_namespace: InstallNamespace = None,
    kubeconfig: Kubeconfig = None,
    context: KubeContext = None,
) -> None:
    """Install or upgrade the gateway on a cluster, and enrol namespaces.

    Pod defaults apply to the namespaces named. An option left out keeps its last value, and an empty
    one restores the default.
    """
    from aiokt._client.check import await_enrolment
    from aiokt._cluster import install as installer
    from aiokt._cluster.api import ClusterApi
    from aiokt._cluster.manifests import everything, network_policy
    from aiokt._cluster.plan import InstallPlan, amended, installed_plan
    from aiokt._cluster.rollout import wait_for_gateway
    from aiokt.wire.schema.cluster import NamespaceDefaults
    from aiokt.wire.schema.routes import normal_host

    _use_cluster()
    home = config.install_namespace
    api = None if print_only or print_policies else ClusterApi.configured()
    with installer.as_administrator():
        before = (api and installed_plan(api, home)) or InstallPlan(home)
    defaults = {
        "pull_secrets": pull_secrets,
        "package_index": package_index,
        "security_context": security_context and _mapping("--security-context", security_context),
        "service_accounts": service_accounts,
        "allow_host_access": host_access,
        "queue_system": queue_system and queue_system.lower(),
        "hosts": hosts and list(dict.fromkeys(map(normal_host, hosts))),
    }
    only_upgrading = before.namespaces and all(value is None for value in defaults.values())
    named = namespaces or ([] if only_upgrading else [config.namespace])
    enrolled = {name: amended(before.namespaces.get(name, NamespaceDefaults()), **defaults) for name in named}
    gateway = amended(
        before.gateway,
        image=image,
        base_image=base_image,
        package_index=gateway_index,
        pull_secrets=gateway_pull_secrets,
        tls_secret=tls_secret,
        storage=storage,
        storage_class=storage_class,
        data_quota=data_quota,
        json_logs=json_logs,
        access_log=access_log,
        trusted_proxies=trusted_proxy,
        otlp_endpoint=otlp_endpoint,
        trace_ratio=trace_ratio,
        count=gateways,
        state_secret=state_secret,
        cpus=gateway_cpus,
        memory=gateway_memory,
        memory_limit=gateway_memory_limit,
        node_selector=gateway_node_selector,
        tolerations=gateway_toleration,
        priority_class=gateway_priority_class,
    )
    plan = InstallPlan(home, gateway, before.namespaces | enrolled, state_identity=before.state_identity)
    if api is None:
        import yaml

        plan.validate()
        items = everything(plan) if print_only else []
        items += [network_policy(home, name) for name in sorted(plan.namespaces) if print_policies]
        sys.stdout.write(yaml.safe_dump_all(items, sort_keys=False))
        return
    output.note(f"Installing into the namespace {home} at {api.context.server}")
    try:
        installer.install(api, plan, output.note, timeout)
        for name, earlier in before.namespaces.items():
            for host in sorted(set(earlier.hosts).difference(plan.namespaces[name].hosts)):
                output.note(f"Withdrew the host {host} from {name}: --host replaces the earlier ones")
        if config.namespace not in plan.namespaces:
            config.namespace = next(iter(named or plan.namespaces))
        _remember(api)
        if wait:
            wait_for_gateway(api, home, timeout, output.note)
            for name in named or [config.namespace]:
                await_enrolment(name)
    finally:
        with contextlib.suppress(Error):  # the next run removes them
            installer.remove_unused_sources(api, home)
    they = "The gateway is" if gateway.count == 1 else f"{gateway.count} gateways are"
    output.say(f"{they} {'ready' if wait else 'starting'}. Enrolled: {', '.join(plan.namespaces)}.")
    output.say(f"Programs on this machine now deploy to the namespace {config.namespace}.")


def uninstall(
    namespaces: Annotated[
        list[str] | None, typer.Option("-n", "--namespace", help="Withdraw only this one; keep the gateway.")
    ] = None,
    yes: options.Yes = False,
    install_namespace: InstallNamespace = None,
    kubeconfig: Kubeconfig = None,
    context: KubeContext = None,
) -> None:
    """Remove the gateway with its services, jobs and tokens. Namespaces, secrets and volumes stay."""
    from aiokt._cluster import install as installer
    from aiokt._cluster.api import ClusterApi
    from aiokt._cluster.plan import installed_plan

    api, home = ClusterApi.configured(), config.install_namespace
    with installer.as_administrator():
        plan = installed_plan(api, home)
    if plan is None:
        output.say(f"There is no gateway in the namespace {home} at {api.context.server}.")
        return
    if strangers := set(namespaces or ()) - plan.namespaces.keys():
        raise ValueError(f"{min(strangers)!r} is not enrolled. These are: {', '.join(plan.namespaces)}")
    what = f"every service and token in {', '.join(namespaces or plan.namespaces) or 'its namespaces'}"
    secret = plan.gateway.state_secret
    if not namespaces:
        what = (
            f"the gateways in {home} and {what}" if secret else f"the gateway in {home}, its jobs, and {what}"
        )
    output.confirm(f"Remove {what}, at {api.context.server}?", yes)
    if namespaces:
        installer.withdraw(api, plan, namespaces)
    else:
        installer.uninstall(api, plan)
    output.say(f"Removed {what}.")
    if secret and not namespaces:
        output.say(f"The database and the bucket are left as they are, and so is the Secret {secret}.")
    if not namespaces and config.backend == "kubernetes":
        output.note("To work on this machine again, run `kt config set backend local`.")


def connect(
    namespace: options.Namespace = None,
    url: Annotated[
        str | None, typer.Option(help="Go straight to this address, with $AIOKT_TOKEN or a token typed in.")
    ] = None,
    ca_file: Annotated[str | None, _setting("ca_file", "--ca-file", "Trust this CA at that address.")] = None,
    install_namespace: InstallNamespace = None,
    kubeconfig: Kubeconfig = None,
    context: KubeContext = None,
) -> None:
    """Use a gateway that is already installed. Nothing is saved unless it answers."""
    from aiokt._client.check import await_enrolment, connection
    from aiokt._cluster.api import ClusterApi
    from aiokt._cluster.install import ensure_token_if_enrolled

    if url:
        config.api_url = url
        config.token = os.environ.get("AIOKT_TOKEN") or typer.prompt("Token", hide_input=True, err=True)
        connection()
        config.write()
    else:
        _use_cluster()
        if context is None:
            config.unset("kube_context")  # connecting anew means the context that is current now
        api = ClusterApi.configured()
        if ensure_token_if_enrolled(api, config.install_namespace, config.namespace):
            await_enrolment(config.namespace)
        connection()
        _remember(api)
    output.say(f"Connected. Programs on this machine now deploy to the namespace {config.namespace}.")


def check(namespace: options.Namespace = None, as_json: options.Json = False) -> None:
    """Find out whether deploying would work, and if not, what to do."""
    from aiokt._client.check import findings

    found = []
    for finding in findings():
        found.append(finding)
        if not as_json:
            style = {"ok": "green", "failed": "red"}.get(finding.state, "yellow")
            output.say(f"{finding.state:8}{finding.check:14}{finding.detail}", style)
    if as_json:
        output.print_json(found)
    raise typer.Exit(found[-1].state == "failed")


def _use_cluster() -> None:
    config.backend = "kubernetes"
    config.api_url = config.token = None


def _remember(api: "ClusterApi") -> None:
    config.write({"kube_context": api.context.name, "install_namespace": config.install_namespace})


def _mapping(flag: str, text: str) -> dict[str, Any]:
    import json

    try:
        return {**json.loads(text)}
    except (ValueError, TypeError):
        raise ValueError(
            f'{flag} must be a JSON object such as {{"runAsUser": 2000}}, not {text!r}'
        ) from None
