"""`kt token`: the token in use, and those that a namespace has."""

import enum
import time
from typing import Annotated, Any

import typer

from aiokt._config import config
from aiokt.cli import output
from aiokt.cli.lookup import client
from aiokt.cli.options import Json, Namespace, Yes, add_command, examples
from aiokt.wire.errors import AuthError, CallLost, ServiceNotFound

TokenName = Annotated[str, typer.Argument(metavar="NAME", help="What the token is known by.")]


class Scope(enum.StrEnum):
    call = "call"
    deploy = "deploy"


def register(app: typer.Typer) -> None:
    usage = 'curl -H "Authorization: Bearer $(kt token)" -d \'{"args": [1, 2]}\' "$ENDPOINT"'
    tokens = typer.Typer(epilog=examples(usage, "kt token create web --scope call"), rich_markup_mode=None)
    tokens.callback(invoke_without_command=True)(token_in_use)
    app.add_typer(tokens, name="token")
    api_key = "kt token create shop --service model --expires 90d --rate-limit 50/s"
    add_command(tokens, "create", create_token, "kt token create ci --scope deploy", api_key)
    add_command(tokens, "list", list_tokens, "kt token list")
    add_command(tokens, "revoke", revoke_token, "kt token revoke ci")


def token_in_use(context: typer.Context, namespace: Namespace = None, as_json: Json = False) -> None:
    """Print the token in use, or manage tokens."""
    from aiokt._blocking import run

    if context.invoked_subcommand is None:
        _print_token(run(client()._locator.locate(config.namespace)).token, as_json)


async def create_token(
    name: TokenName,
    scope: Annotated[Scope, typer.Option(help="deploy lets its holder run any code.")] = Scope.call,
    services: Annotated[
        list[str] | None,
        typer.Option(
            "--service", metavar="NAME", help="Make it an API key, for this service only. Repeatable."
        ),
    ] = None,
    expires: Annotated[
        str | None, typer.Option(metavar="DURATION", help="How long it works, as 90d.")
    ] = None,
    rate_limit: Annotated[
        str | None, typer.Option(metavar="RATE", help="An API key's most calls, as 50/s, 600/m or 1000/h.")
    ] = None,
    namespace: Namespace = None,
    as_json: Json = False,
) -> None:
    """Make a token for one namespace, and print it."""
    from aiokt._client.connection.features import require_feature
    from aiokt._resources.values import seconds
    from aiokt.wire.schema.tokens import TokenLimits

    lifetime = (
        None if expires is None else seconds(int(expires) if expires.isdecimal() else expires, "--expires")
    )
    exact = tuple([await _exact_name(service) for service in services or ()])
    TokenLimits(exact, None, rate_limit).check(scope.value)
    given = {"services": exact or None, "lifetime": lifetime, "rate_limit": rate_limit}
    limits = {option: value for option, value in given.items() if value is not None}
    if limits:
        require_feature((await client()._session()).welcome, "api_keys", "limits on tokens")
    arguments = {"name": name, "scope": scope.value, **limits}
    _print_token(await client()._operate("tokens.create", arguments), as_json)


async def _exact_name(service: str) -> str:
    import asyncio

    from aiokt._names import service_name

    if "," in service:
        raise ValueError(f"--service takes one name, not {service!r}; repeat it for each")
    try:
        return (await client().status(service)).name
    except ServiceNotFound:
        name = await asyncio.to_thread(service_name, service)
        output.warn(f"there is no service {name} yet; the key will work for it once there is")
        return name


async def list_tokens(namespace: Namespace = None, as_json: Json = False) -> None:
    """List the tokens' names, scopes and limits."""
    tokens = await client()._operate("tokens.list", {})
    if as_json:
        output.print_json(tokens)
    elif any(token.keys() - {"name", "scope"} for token in tokens):
        output.print_table(("name", "scope", "services", "rate limit", "expires"), map(_with_limits, tokens))
    else:
        output.print_table(("name", "scope"), [(token["name"], token["scope"]) for token in tokens])


def _with_limits(token: dict[str, Any]) -> tuple[object, ...]:
    if (expires := token.get("expires")) is not None:
        expires = output.until(expires) if expires > time.time() else "expired"
    return (
        token["name"],
        token["scope"],
        ",".join(token.get("services", ())),
        token.get("rate_limit"),
        expires,
    )


def revoke_token(name: TokenName, yes: Yes = False, namespace: Namespace = None) -> None:
    """Make a token stop working."""
    from aiokt._blocking import run

    output.confirm(f"Revoke the token {name} of {config.namespace}?", yes)
    in_use = run(_revoke(name))
    output.say(f"Revoked {name}.")
    if in_use:
        output.note("That was the token in use here. On a cluster, `kt install` makes a new default one.")


async def _revoke(name: str) -> bool:
    """Whether it was this connection's own token. The gateway then hangs up before it can answer."""
    try:
        await client()._operate("tokens.revoke", {"name": name})
    except CallLost:
        try:
            remaining = await client()._operate("tokens.list", {})
        except AuthError:
            return True
        if any(token["name"] == name for token in remaining):
            raise
    return False


def _print_token(token: str, as_json: bool) -> None:
    if as_json:
        output.print_json({"token": token})
    else:
        output.say(token)
