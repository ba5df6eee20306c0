"""What is wrong with a bucket or its settings, in words that show no secret."""

import os
import re
from urllib.parse import urlsplit

from aiokt.wire.errors import Error

_URL = re.compile(r"(s3|gs|az)://[a-zA-Z0-9][\w.-]*(/[\w.=+-]+)*/?", re.ASCII)
_ENDPOINT = re.compile(r"https?://[\w.:\[\]-]+(/[\w./-]*)?", re.ASCII)
_PREFIXES = {"s3": "AWS_", "gs": "GOOGLE_", "az": "AZURE_"}
_SECRET_NAME = re.compile(r"(AWS|GOOGLE|AZURE)_.*(KEY|SECRET|TOKEN)")
_CAUSE_LIMIT = 300


def check_settings(url: str) -> None:
    """obstore takes other schemes too, and some mistakes make it panic without saying which."""
    if not _URL.fullmatch(url):  # not shown, since a password may have been put in it
        raise Error(
            "AIOKT_BUCKET_URL must be s3://BUCKET, gs://BUCKET or az://CONTAINER, with or without a /PREFIX. "
            "The endpoint and the keys go in the provider's own variables, such as AWS_ENDPOINT_URL"
        )
    check_variables(url)


def check_variables(url: str) -> None:
    prefix = _PREFIXES[urlsplit(url).scheme]
    for name, value in os.environ.items():
        if not name.startswith(prefix) or value.startswith("{"):  # Google's key is a JSON document
            continue
        if value != value.strip():
            raise Error(
                f"the bucket {url} cannot be used: {name} begins or ends with a space or a line break"
            )
        if name.removesuffix("_URL").endswith("_ENDPOINT") and not _ENDPOINT.fullmatch(value):
            raise Error(
                f"the bucket {url} cannot be used: {name} must be like https://HOST or http://HOST:PORT"
            )


def cause_of(error: Exception) -> str:
    """Only chosen parts of obstore's text: a query or a server's answer can hold a signature or a token."""
    text = str(error)
    server = (
        found[1] + found[2] if (found := re.search(r"(https?://)(?:[^\s/]*@)?([^\s/?]+)", text)) else None
    )
    if status := re.search(r"status code: (\d{3}[A-Za-z ]*)", text):
        code = re.search(r"<Code>(\w+)</Code>", text)
        cause = f"{server or 'its server'} answers {status[1].strip()}" + (f" ({code[1]})" if code else "")
    elif "BadScheme" in text:
        cause = f"{server} is not encrypted; if that is meant, set AWS_ALLOW_HTTP or AZURE_ALLOW_HTTP to true"
    elif server:
        reasons = re.findall(r'(?:message|error): "([^"]+)"|(InvalidCertificate|InvalidMessage)', text)
        reason = "".join(reasons[-1]) if reasons else "the connection failed"
        cause = f"{server} cannot be reached ({reason})"
    else:
        cause = text.partition("\n")[0]
    for name, value in os.environ.items():
        if value and _SECRET_NAME.match(name):
            cause = cause.replace(value, "***")
    return cause[:_CAUSE_LIMIT]
