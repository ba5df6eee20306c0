"""`kt secrets`: storing credentials for services."""

from typing import Annotated, Any

import typer

from aiokt.cli import output
from aiokt.cli.options import Json, Namespace, Yes, add_command, add_group

Name = Annotated[str, typer.Argument(metavar="NAME", help="The secret's name.")]
Prefix = Annotated[str, typer.Option("-x", "--prefix", help="Only names that start with this.")]


def register(app: typer.Typer) -> None:
    group = add_group(app, "secrets", "Store credentials for services.", "kt secrets create --provider aws")
    add_command(group, "list", list_secrets, "kt secrets list")
    add_command(
        group,
        "create",
        create,
        "kt secrets create --provider aws",
        "kt secrets create database -v DB_USER -v DB_PASSWORD",
        "kt secrets create tls --path certs/ --mount-path /etc/tls",
    )
    add_command(group, "describe", describe, "kt secrets describe database --show")
    add_command(group, "delete", delete, "kt secrets delete database --yes")


def list_secrets(prefix: Prefix = "", namespace: Namespace = None, as_json: Json = False) -> None:
    """List the secrets, without their values."""
    secrets = _matching(prefix)
    if as_json:
        output.print_json(secrets)
    else:
        rows = [[each["name"], each["provider"], ", ".join(each["keys"]), _form(each)] for each in secrets]
        output.print_table(["name", "provider", "keys", "as"], rows)


def create(
    name: Annotated[
        str | None, typer.Argument(metavar="[NAME]", help="By default, named after its source.")
    ] = None,
    provider: Annotated[
        str | None, typer.Option("-c", "--provider", help="A built-in provider, such as aws or openai.")
    ] = None,
    path: Annotated[str | None, typer.Option("-p", "--path", help="A file, or a folder of files.")] = None,
    variables: Annotated[
        list[str] | None, typer.Option("-v", "--env-vars", help="A variable of this shell, by name. Repeats.")
    ] = None,
    mount_path: Annotated[str | None, typer.Option(help="The directory in which pods get the files.")] = None,
    override: Annotated[bool, typer.Option("--override", help="Replace a secret of that name.")] = False,
    namespace: Namespace = None,
    as_json: Json = False,
) -> None:
    """Create a secret from a provider, files or environment variables."""
    from aiokt._resources.secret import Secret

    if not (provider or path or variables):
        raise ValueError("say where the values are, with --provider, --path or --env-vars")
    if any("=" in each for each in variables or ()):
        raise ValueError("--env-vars takes names, since others can read a command line: export the value")
    names = [word.strip() for each in variables or () for word in each.split(",")]
    secret = Secret(name, provider, None, path, names or None, override, mount_path=mount_path).create()
    if as_json:
        describe(secret.name, as_json=True)
    else:
        output.say(f"Stored the secret {secret.name}")


def describe(
    name: Name,
    show: Annotated[bool, typer.Option("-s", "--show", help="Print the values too.")] = False,
    namespace: Namespace = None,
    as_json: Json = False,
) -> None:
    """Show a secret's keys, and how services get it."""
    from aiokt._resources.access import operate

    secret = _complete(operate("secrets.get", name=name, reveal=show))
    if as_json:
        output.print_json(secret)
        return
    keys = ", ".join(secret["keys"])
    output.print_fields({"name": name, "provider": secret["provider"], "keys": keys, "as": _form(secret)})
    for key, value in secret.get("values", {}).items():
        output.say(f"{key}={value}")


def delete(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="The secret's name.")] = None,
    prefix: Prefix = "",
    namespace: Namespace = None,
    yes: Yes = False,
) -> None:
    """Delete a secret, or all with a prefix."""
    from aiokt._resources.secret import Secret

    if bool(name) == bool(prefix):
        raise ValueError("give either a secret's name or --prefix")
    secrets = [Secret.from_name(name)] if name else [Secret(each["name"]) for each in _matching(prefix)]
    if not secrets:
        raise ValueError(f"no secret's name starts with {prefix!r}")
    output.confirm(f"Delete {', '.join(secret.name for secret in secrets)}?", yes)
    for secret in secrets:
        secret.delete()
        output.say(f"Deleted the secret {secret.name}")


def _matching(prefix: str) -> list[dict[str, Any]]:
    from aiokt._resources.access import operate

    found = [_complete(each) for each in operate("secrets.list") if each["name"].startswith(prefix)]
    return sorted(found, key=lambda each: each["name"])


def _complete(secret: dict[str, Any]) -> dict[str, Any]:
    return secret | {field: secret.get(field) for field in ("provider", "mount_path")}


def _form(secret: dict[str, Any]) -> str:
    return f"files in {secret['mount_path']}" if secret["mount_path"] else "variables"
