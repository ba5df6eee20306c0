"""Taking a backup. Blocks: the file's work is done in the caller's thread, between the gateway's answers."""

import contextlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from aiokt._backup.archive import BackupWriter, writing
from aiokt._blocking import iterate, run
from aiokt._client.client import AsyncClient
from aiokt.wire.codecs import dataclass_codec
from aiokt.wire.errors import Error, ProtocolError, SecretNotFound
from aiokt.wire.schema.backup import SavedJob, SavedSecret, SavedService
from aiokt.wire.storage.blobs import pull
from aiokt.wire.storage.manifest import MAX_TOTAL_BYTES


@dataclass
class BackupReport:
    namespace: str
    services: list[str] = field(default_factory=list)
    incomplete: list[str] = field(default_factory=list)  # those of them whose files the gateway had lost
    jobs: int = 0
    unfinished_jobs: int = 0
    secrets: list[str] = field(default_factory=list)
    needs_secrets: list[str] = field(default_factory=list)  # that the services use, and the file lacks
    needs_volumes: list[str] = field(default_factory=list)
    omits_keys: bool = False  # the data store has some


def take_backup(client: AsyncClient, path: Path, *, secrets: bool) -> BackupReport:
    report = BackupReport(client.namespace)
    with writing(path, client.namespace) as writer:
        try:
            first_page = run(client._operate("backup.jobs", {}))
        except ProtocolError as error:
            raise Error(f"{error}. Upgrade the gateway to back it up") from None
        # After the first page, so that no job in the file is newer than the list of services.
        for status in run(client.services()):
            if data := run(client._operate("backup.service", {"name": status.name})):
                _add_service(client, writer, _understood(SavedService, data), report)
        if report.incomplete and path.exists() and path.stat().st_size:
            raise Error(
                f"the gateway has lost files of {', '.join(report.incomplete)}, which {path} may hold, "
                "so it is not replaced. Restore from it, deploy them again, or name another file"
            )
        _add_jobs(client, writer, first_page, report)
        if secrets:
            _add_secrets(client, writer, report)
    with contextlib.suppress(ProtocolError):  # an earlier release has no keys
        report.omits_keys = run(client._operate("keys.exist", {}))
    report.needs_secrets = sorted(set(report.needs_secrets) - set(report.secrets))
    report.needs_volumes = sorted(set(report.needs_volumes))
    return report


def _add_service(
    client: AsyncClient, writer: BackupWriter, service: SavedService, report: BackupReport
) -> None:
    wanted = {digest: MAX_TOTAL_BYTES for digest in service.blobs if digest not in writer.blobs}
    for pieces in iterate(pull(client._operate, wanted)):
        writer.add_pieces(pieces)
    if not writer.blobs.issuperset(wanted):
        raise Error(f"files of {service.name} went missing during the backup; run `kt check`")
    writer.add_service(service)
    report.services.append(service.name)
    report.incomplete += [service.name] * service.incomplete
    report.needs_secrets += [secret.name for secret in service.serving.spec.pod.secrets]
    report.needs_volumes += [volume.name for volume in service.serving.spec.pod.volumes]


def _add_jobs(client: AsyncClient, writer: BackupWriter, page: Any, report: BackupReport) -> None:
    while jobs := _understood(list[SavedJob], page["jobs"]):
        writer.add_jobs(jobs)
        report.jobs += len(jobs)
        report.unfinished_jobs += sum(job.ended is None for job in jobs)
        page = run(client._operate("backup.jobs", {"before": page["before"]}))


def _add_secrets(client: AsyncClient, writer: BackupWriter, report: BackupReport) -> None:
    for info in run(client._operate("secrets.list", {})):
        with contextlib.suppress(SecretNotFound):  # deleted meanwhile
            writer.add_secret(
                _understood(SavedSecret, run(client._operate("backup.secret", {"name": info["name"]})))
            )
            report.secrets.append(info["name"])


def _understood(shape: Any, data: Any) -> Any:
    """To pass over a later gateway's fields would make a backup that restores to something else."""
    try:
        return dataclass_codec.load(shape, data)
    except ValueError as error:
        raise Error(f"the gateway is of a later release than this aiokt, so upgrade it: {error}") from None
