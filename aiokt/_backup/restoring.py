"""Restoring a backup. It only adds what the namespace lacks, so it can be interrupted and repeated."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from aiokt import _code
from aiokt._backup.archive import BackupReader
from aiokt._blocking import run
from aiokt._client.client import AsyncClient
from aiokt._client.deploy.submit import host_argument
from aiokt.wire.codecs import dataclass_codec, plain
from aiokt.wire.errors import Error, ProtocolError, SecretNotFound, ServiceNotFound, TransientError
from aiokt.wire.schema.backup import INLINE_JOBS_LIMIT, SavedJob, SavedSecret, SavedService
from aiokt.wire.schema.spec import ServiceSpec
from aiokt.wire.schema.status import Description
from aiokt.wire.storage.blobs import digest_of


@dataclass(frozen=True)
class RestoreResult:
    kind: str  # "secret" or "service"
    name: str
    state: str  # "restored", "mended", "kept" or "failed"
    detail: str | None = None


class Restorer:
    """Blocks: the file's work is done in the caller's thread, between the gateway's answers."""

    def __init__(
        self, client: AsyncClient, backup: BackupReader, only: Collection[str], *, dry_run: bool
    ) -> None:
        """With names in `only`, it restores those services, their secrets and their jobs."""
        self._client = client
        self._backup = backup
        self._only = only
        self._dry_run = dry_run
        names = [backup.service(member).name for member in backup.services]
        if unknown := set(only) - set(names):
            raise ServiceNotFound(
                f"the backup has no service {min(unknown)}; it has {', '.join(names) or 'none'}"
            )
        try:  # an earlier gateway says so now, and not after it has been sent code
            self._restore_page([], rerun=False)
        except ProtocolError as error:
            raise Error(f"{error}. Upgrade the gateway to restore to it") from None

    def secrets(self) -> Iterator[RestoreResult]:
        used = {ref.name for service in self._services() for ref in service.serving.spec.pod.secrets}
        for secret in map(self._backup.secret, self._backup.secrets):
            if not self._only or secret.name in used:
                try:
                    yield RestoreResult("secret", secret.name, *self._restore_secret(secret))
                except TransientError:
                    raise
                except (Error, ValueError) as error:
                    yield RestoreResult("secret", secret.name, "failed", str(error))

    def services(self) -> Iterator[RestoreResult]:
        for service in self._services():
            try:
                yield RestoreResult("service", service.name, *self._restore_service(service))
            except TransientError:
                raise
            except (Error, ValueError) as error:
                yield RestoreResult("service", service.name, "failed", str(error))

    def jobs(self, *, rerun: bool) -> Counter[str]:
        """How many were "restored", "kept", "expired", left "in doubt", or "queued" again."""
        counts: Counter[str] = Counter()
        to_rerun = []
        for page in self._backup.pages:
            jobs = self._jobs(page)
            settled = [job for job in jobs if not (rerun and job.ended is None)]
            counts.update(self._restore_page(settled, rerun=False))
            to_rerun += [page] * (len(settled) < len(jobs))
        for page in reversed(to_rerun):  # in the order in which they were spawned
            unfinished = [job for job in reversed(self._jobs(page)) if job.ended is None]
            counts.update(self._restore_page(unfinished, rerun=True))
        return counts

    def _services(self) -> Iterator[SavedService]:
        services = map(self._backup.service, self._backup.services)
        return (service for service in services if not self._only or service.name in self._only)

    def _jobs(self, page: str) -> list[SavedJob]:
        return [job for job in self._backup.jobs(page) if not self._only or job.service in self._only]

    def _restore_secret(self, secret: SavedSecret) -> tuple[str, str | None]:
        try:
            live = run(self._client._operate("backup.secret", {"name": secret.name}))
        except SecretNotFound:
            if not self._dry_run:
                run(self._client._operate("secrets.put", asdict(secret)))
            return "restored", None
        return "kept", None if live["values"] == secret.values else "the backup has other values"

    def _restore_service(self, saved: SavedService) -> tuple[str, str | None]:
        client, before, warnings = self._client, self._describe(saved.name), []
        is_new = before is None
        if not self._dry_run:
            run(client._upload(self._backup.blobs(saved)))
            host = run(host_argument(client, client.namespace, _code.host(Path.cwd())))
            arguments = {"saved": dataclass_codec.dump(replace(saved, blobs=())), **host}
            answer = run(client._operate("restore.service", arguments))
            is_new, warnings = answer["restored"], answer["warnings"]
        if is_new or before is None:
            return "restored", "; ".join([f"revision {saved.serving.number}", *warnings])
        is_same = _without_versions(before.spec) == _without_versions(saved.serving.spec)
        if before.status.lost_files:
            after = None if self._dry_run else self._describe(saved.name)
            if after.status.lost_files if after else saved.incomplete or not is_same:
                return "failed", "it has lost files that the backup lacks; deploy it again"
            return "mended", "its lost files are back"
        if is_same:
            return "kept", None
        return "kept", "it differs from the backup's; to go back to that, tear it down and restore again"

    def _describe(self, name: str) -> Description | None:
        try:
            return run(self._client._describe(name))
        except ServiceNotFound:
            return None

    def _restore_page(self, jobs: Sequence[SavedJob], *, rerun: bool) -> list[str]:
        page: bytes | str = plain.pack(dataclass_codec.dump(jobs))
        if isinstance(page, bytes) and len(page) > INLINE_JOBS_LIMIT:
            run(self._client._upload({(digest := digest_of(page)): page}))
            page = digest
        arguments = {"page": page, "rerun": rerun, "dry_run": self._dry_run}
        return list(run(self._client._operate("restore.jobs", arguments)))


def _without_versions(spec: ServiceSpec) -> ServiceSpec:
    secrets = tuple(replace(secret, version="") for secret in spec.pod.secrets)
    mounts = tuple(replace(mount, id="") for mount in spec.mounts)
    return replace(spec, pod=replace(spec.pod, secrets=secrets), mounts=mounts)
