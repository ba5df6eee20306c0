"""What is public stays. After adding to it, run this file with `python`, which only ever adds to the list."""

import dataclasses
import inspect
import sys
from pathlib import Path

import typer

import aiokt as kt
from aiokt.cli import _application

PROMISED = Path(__file__).with_name("public_names.txt")
_SEPARATOR = " | "


def _default(value):
    return repr(value) if isinstance(value, str | int | float | tuple | None) else "..."


def _signature(function):
    """A new parameter adds a fact. If it is required or moves another, it also changes one."""
    try:
        parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    except ValueError:
        return
    required = []
    for position, each in enumerate(parameters):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield "*args" if each.kind is each.VAR_POSITIONAL else "**kwargs"
            continue
        name = "_" if each.kind is each.POSITIONAL_ONLY else each.name
        place = "" if each.kind is each.KEYWORD_ONLY else f"{position}:"
        if each.default is each.empty:
            required.append(name)
        yield place + name + ("" if each.default is each.empty else f"={_default(each.default)}")
    yield f"needs({', '.join(required)})"
    if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
        yield "async"


def _is_ours(value):
    return getattr(value, "__module__", "").startswith("aiokt")


def _describe(name, value):
    if inspect.ismodule(value):
        yield name, ["module"]
        own = [
            key for key, member in vars(value).items() if getattr(member, "__module__", "") == value.__name__
        ]
        for key in getattr(value, "__all__", own):
            if not key.startswith("_"):
                yield from _describe(f"{name}.{key}", getattr(value, key))
    elif inspect.isclass(value):
        bases = [base.__name__ for base in value.__mro__[1:-2] if issubclass(value, Exception)]
        constructor = () if dataclasses.is_dataclass(value) else _signature(value)
        yield name, ["class", *(f"is {base}" for base in bases), *constructor]
        for owner in reversed(list(filter(_is_ours, value.__mro__))):
            for key in [*inspect.get_annotations(owner), *vars(owner)]:
                inherited_error = owner is not value and issubclass(value, Exception)
                if not key.startswith("_") and not inherited_error:
                    member = getattr(value, key, None)
                    is_method = inspect.isfunction(member) or inspect.ismethod(member)
                    yield f"{name}.{key}", list(_signature(member)) if is_method else ["attribute"]
    elif callable(value):
        yield name, list(_signature(value))
    else:
        yield from _describe(name, type(value))


def _commands(name, command):
    facts, needs = ["command"], []
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    for each in command.params:
        if each in arguments:
            facts.append(label := f"argument {arguments.index(each)}")
        else:
            takes = "" if each.is_flag else " VALUE"
            facts += [flag + takes for flag in (*each.opts, *each.secondary_opts)]
            label = each.opts[0]
        needs += [label] * each.required
    yield name, [*facts, f"needs({', '.join(needs)})"]
    for word, subcommand in getattr(command, "commands", {}).items():
        yield from _commands(f"{name} {word}", subcommand)


def present():
    from aiokt._client.handles.remote import Remote

    roots = {f"aiokt.{name}": getattr(kt, name) for name in kt.__all__}
    roots |= {"a remote method": Remote, "aiokt.context()": type(kt.context())}
    found = dict(pair for name, value in roots.items() for pair in _describe(name, value))
    return found | dict(_commands("kt", typer.main.get_command(_application())))


def broken_promises(now):
    promised = (line.split(_SEPARATOR) for line in PROMISED.read_text().splitlines())
    return [f"{name}: {fact}" for name, *facts in promised for fact in facts if fact not in now.get(name, ())]


def test_nothing_public_is_removed_or_changed():
    assert broken_promises(present()) == []


def test_a_removal_or_a_change_would_be_noticed():
    now = present()
    del now["aiokt.Job.cancel"]
    now["kt list"].remove("--json")
    now["aiokt.AsyncClient.scale"] = list(_signature(lambda name, reason, replicas: None))
    assert set(broken_promises(now)) >= {
        "aiokt.Job.cancel: needs()",
        "kt list: --json",
        "aiokt.AsyncClient.scale: 1:replicas",
        "aiokt.AsyncClient.scale: needs(name, replicas)",
    }


if __name__ == "__main__":
    names = present()
    if PROMISED.exists() and (broken := broken_promises(names)):
        sys.exit("\n".join(["These were promised:", *broken]))
    PROMISED.write_text("".join(_SEPARATOR.join([name, *names[name]]) + "\n" for name in sorted(names)))
