"""The files under `$AIOKT_HOME/local`, which only their owner can read.

gateway.json               which process the gateway is, and where it listens
gateway.lock, start.lock   held by the running gateway, and by a client that starts or stops it
stopped                    there if the last gateway was stopped on purpose, with its services
gateway.log, tokens.json
services/<namespace>/<service>
pods/<namespace>/<pod>/    pod.json, stderr.log, its file secrets, and run/ for the pod itself
secrets/<namespace>/<name>/, volumes/<namespace>/<name>/
data/                      blobs and jobs
cache/                     finished image steps
"""

import contextlib
import errno
import fcntl
import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from aiokt.wire.errors import VersionMismatchError
from aiokt.wire.host.processes import Process
from aiokt.wire.storage.atomic import write_atomically

FORMAT = 1
OWNER = {"name": "owner", "namespace": "*", "scope": "deploy"}
POD_RECORD = "pod.json"
STOP_GRACE = 10.0  # between a pod's SIGTERM and its SIGKILL


@dataclass(frozen=True)
class GatewayRecord:
    pid: int
    birth: str | None
    host: str
    port: int
    version: str
    certificate: str | None = None

    @property
    def process(self) -> Process:
        return Process(self.pid, self.birth)

    @property
    def url(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{'https' if self.certificate else 'http'}://{host}:{self.port}"


class LocalHome:
    def __init__(self, home: Path) -> None:
        self.root = home.absolute() / "local"
        self.log = self.root / "gateway.log"
        self.services = self.root / "services"
        self.pods = self.root / "pods"
        self.secrets = self.root / "secrets"
        self.volumes = self.root / "volumes"
        self.data = self.root / "data"
        self.cache = self.root / "cache"

    def gateway(self) -> GatewayRecord | None:
        """The last gateway to start, which may be dead."""
        with contextlib.suppress(ValueError, KeyError):  # a damaged record is only a lost hint
            if stored := read_document(self.root / "gateway.json"):
                return GatewayRecord(**{field.name: stored[field.name] for field in fields(GatewayRecord)})
        return None

    def save_gateway(self, record: GatewayRecord) -> None:
        path = self.root / "gateway.json"
        try:
            write_document(path, asdict(record), durable=False)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT) or not path.exists():
                raise
            # Running pods need their gateway even now, and the last record's block has room.
            with path.open("r+b", buffering=0) as file:
                file.write(_serialized(asdict(record)).ljust(path.stat().st_size))
        self.mark_stopped(False)

    def mark_stopped(self, stopped: bool) -> None:
        with contextlib.suppress(OSError):
            (self.root / "stopped").touch() if stopped else (self.root / "stopped").unlink()

    def is_stopped(self) -> bool:
        return (self.root / "stopped").exists() or self.gateway() is None

    def tokens(self) -> list[dict[str, Any]]:
        path = self.root / "tokens.json"
        stored = read_document(path)
        tokens: Any
        tokens, limited = ([], []) if stored is None else (stored.get("tokens"), stored.get("limited", []))
        if not (_are_tokens(tokens, limited=False) and _are_tokens(limited, limited=True)):
            raise ValueError(f"{path} holds a malformed token; repair it, or delete it to revoke them all")
        return [*tokens, *limited]

    def save_tokens(self, tokens: list[dict[str, Any]]) -> None:
        """Those with limits go in a list of their own, which the first release does not read."""
        document = {"tokens": [token for token in tokens if "limits" not in token]}
        if limited := [token for token in tokens if "limits" in token]:
            document["limited"] = limited
        write_document(self.root / "tokens.json", document)

    def owner_token(self) -> str | None:
        return next((token["value"] for token in self.tokens() if OWNER.items() <= token.items()), None)

    def pod_records(self) -> dict[Path, dict[str, Any] | None]:
        """Every pod's directory, with its record if it has a sound one."""
        records: dict[Path, dict[str, Any] | None] = dict.fromkeys(sorted(self.pods.glob("*/*/")))
        for directory in records:
            with contextlib.suppress(ValueError):
                records[directory] = read_document(directory / POD_RECORD)
        return records

    @contextlib.contextmanager
    def lock(self, name: str, *, wait: bool = True) -> Iterator[None]:
        """Raises BlockingIOError if it is held and `wait` is false."""
        self.root.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.root.mkdir(mode=0o700, exist_ok=True)
        self.root.chmod(0o700)
        with open(self.root / f"{name}.lock", "ab") as file:
            fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
            try:
                yield
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)  # closing would leave it to a child forked meanwhile


def _are_tokens(stored: Any, *, limited: bool) -> bool:
    texts = {*OWNER, "value"}
    return isinstance(stored, list) and all(
        isinstance(token, dict)
        and token.keys() == texts | ({"limits"} if limited else set())
        and all(token[name] and isinstance(token[name], str) for name in texts)
        and token["scope"] in ("deploy", "call")
        for token in stored
    )


def read_document(path: Path) -> dict[str, Any] | None:
    """None if there is no such file. Raises ValueError if it is damaged."""
    try:
        document = json.loads(path.read_bytes())
    except FileNotFoundError:
        return None
    except ValueError as error:
        raise ValueError(f"{path} is damaged ({error}); repair or delete it") from None
    if not isinstance(document, dict) or not isinstance(document.get("format"), int):
        raise ValueError(f"{path} was not written by aiokt; delete it")
    if document.pop("format") > FORMAT:
        raise VersionMismatchError(f"{path} was written by a later aiokt; upgrade, or use another AIOKT_HOME")
    return document


def write_document(path: Path, content: dict[str, Any], *, durable: bool = True) -> None:
    write_atomically(path, _serialized(content), durable=durable)


def _serialized(content: dict[str, Any]) -> bytes:
    return json.dumps({"format": FORMAT, **content}, indent=1).encode()
