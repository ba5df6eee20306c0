"""Reading text files as people's editors save them."""

import io
import json


def decode_text(data: bytes, *, lossy: bool = False) -> str:
    """UTF-8, 16 or 32, with no byte order mark and `\\n` for every line ending.

    Bytes that are not UTF-8 come as in a file's name. Damaged UTF-16 or 32 raises UnicodeDecodeError,
    unless `lossy`.
    """
    encoding = json.detect_encoding(data)  # JSON's rule is also YAML's
    errors = "replace" if lossy and not encoding.startswith("utf-8") else "surrogateescape"
    return io.TextIOWrapper(io.BytesIO(data), encoding, errors).read()
