"""From requirements as people write them, in a list or as the lines of a file, to pip's arguments."""

import re
import shlex
import warnings

_COMMENT = re.compile(r"(?:^|\s)#.*")
_NAMED = re.compile(r"[A-Za-z][\w.-]*(\[[\w,.-]*\])?([<>=!~]=*[\w.*+!-]+,?)*")
_HASH = re.compile(r"\s--hash[= ]\s*\S+")


def pip_arguments(items: list[str]) -> list[str]:
    lines = [_COMMENT.sub("", line) for item in items for line in item.lstrip("\ufeff").splitlines()]
    text, hashes = _HASH.subn("", re.sub(r"\\[ \t]*(\n|$)", " ", "\n".join(lines)))
    if hashes:
        warnings.warn(
            'pip checks hashes only in a file, so these go unchecked. Use pip_install("-r requirements.txt")',
            RuntimeWarning,
            stacklevel=3,
        )
    return [word for line in text.splitlines() for word in _words(line.strip())]


def _words(line: str) -> list[str]:
    """A requirement as one word, whatever it holds, and then its options."""
    name, *options = re.split(r"(?:^|\s)(?=--?[a-zA-Z])", line, maxsplit=1)
    try:
        if line.startswith(("'", '"')):  # quoted for a shell
            return shlex.split(line)
        names = name.split() if all(map(_NAMED.fullmatch, name.split())) else [name.strip()]
        return [*names, *shlex.split("".join(options))]
    except ValueError as error:
        raise ValueError(f"pip_install cannot read {line!r}: {error}") from None
