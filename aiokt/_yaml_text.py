"""The one repair of YAML files: a tab or a no-break space outside a value counts as spaces.

People indent with tabs and paste from web pages, and PyYAML separates with spaces alone. Its own scanner
says where the values are. A file that needs no repair is not touched.
"""

import re

import yaml

from aiokt._text import decode_text

_NO_BREAK = "\N{NO-BREAK SPACE}"
EVERY_BLANK = re.compile(r"[\t\xa0]")
# After a word, a no-break space belongs to it, even at the end of a value or before a `#`.
BLANKS_BEFORE_WORDS = re.compile(r"\t|(?<![^\s:-])\xa0+")


class UnreadableLine(ValueError):
    def __init__(self, before: str, problem: str) -> None:
        line = before.count("\n") + 1
        super().__init__(f"line {line}: {problem}")


def yaml_text(data: bytes, blanks: re.Pattern[str] = EVERY_BLANK, *, nested: bool = True) -> str:
    """Raises UnreadableLine or a MarkedYAMLError. `nested`: whether the depth of a line has a meaning."""
    advice = "unreadable character; save the file as UTF-8"
    try:
        text = decode_text(data)
        yaml.reader.Reader(text)  # which checks the characters
    except UnicodeDecodeError as error:
        raise UnreadableLine(error.object[: error.start].decode(error.encoding, "replace"), advice) from None
    except yaml.reader.ReaderError as error:
        raise UnreadableLine(text[: error.position], advice) from None
    if not blanks.search(text) or _is_sound(text, blanks):
        return text
    tab = re.search(r"(?m)^\t+ *[^\s#]", text)
    if not nested:
        text = re.sub(r"(?m)^[ \t\xa0]+", lambda found: found[0].expandtabs(2), text)
    elif tab and re.search(r"(?m)^ +[^\s#]", text) and not text.lstrip().startswith("{"):
        raise UnreadableLine(text[: tab.start()], "this line is indented with a tab, and others with spaces")
    return _repaired(text, blanks)


def _scalars(text: str) -> list[tuple[int, int, str | None]]:
    """Where each starts and ends, and its style: a quote, `|`, `>` or None."""
    tokens = (token for token in yaml.scan(text, yaml.SafeLoader) if isinstance(token, yaml.ScalarToken))
    return [(token.start_mark.index, token.end_mark.index, token.style) for token in tokens]


def _is_sound(text: str, blanks: re.Pattern[str]) -> bool:
    """PyYAML refuses a stray tab, but takes a no-break space for part of an unquoted value."""
    try:
        return not any(not style and blanks.search(text, start, end) for start, end, style in _scalars(text))
    except yaml.MarkedYAMLError:
        return False


def _repaired(text: str, blanks: re.Pattern[str]) -> str:
    typed = text.replace("\t", "\t\t")  # a tab is two spaces wide, and both texts must line up
    spaced = blanks.sub(lambda found: " " * len(found[0]), typed)
    pieces, done = list[str](), 0
    for start, end, style in _scalars(spaced):
        pieces += spaced[done:start], _as_typed(typed[start:end], spaced[start:end], style)
        done = end
    return "".join([*pieces, spaced[done:]])


def _as_typed(typed: str, spaced: str, style: str | None) -> str:
    """A value with its own blanks back. Only the indentation of its later lines stays repaired."""
    first, *lines = typed.split("\n")
    if style in ("|", ">"):
        first, *body = spaced.split("\n")
        depth = min((len(line) - len(line.lstrip(" ")) for line in body if line.strip(" ")), default=0)
        lines = [_block_line(line, repaired, depth) for line, repaired in zip(lines, body, strict=True)]
    else:
        lines = [re.sub(r"^[ \t\xa0]+", lambda found: " " * len(found[0]), line) for line in lines]
    value = "\n".join([first, *lines]).replace("\t\t", "\t")
    # PyYAML reads a tab only between quotes.
    return "'{}'".format(value.replace("'", "''")) if not style and "\t" in value else value


def _block_line(typed: str, spaced: str, depth: int) -> str:
    if _NO_BREAK in typed[:depth]:  # pasted, so that the deeper indentation of a script was spaces too
        depth = len(typed) - len(typed.lstrip(" " + _NO_BREAK))
    return spaced[:depth] + typed[depth:]
