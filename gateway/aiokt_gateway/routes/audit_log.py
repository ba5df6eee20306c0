"""Who asked for which change: a log for each namespace, kept with the services' own."""

import json
import logging
import time
from typing import Any

from aiokt_gateway.control.log_buffer import LiveLog, LogSource
from aiokt_gateway.store.log_runs import LogKey
from aiokt_gateway.store.logs import LogStore

logger = logging.getLogger("aiokt_gateway.audit")


def audit_key(namespace: str) -> LogKey:
    return LogKey(namespace, "", "audit")


class AuditLog:
    def __init__(self, store: LogStore, gateway: str) -> None:
        self._store = store
        self._gateway = gateway
        self._sources: dict[str, LogSource] = {}

    def write(self, namespace: str, entry: dict[str, Any]) -> None:
        """It is filed under the `name` in its arguments, as a service's line is under its request id."""
        if namespace not in self._sources:
            log = LiveLog(self._store, audit_key(namespace), 0.0)
            self._sources[namespace] = LogSource(log, self._gateway)
        text = json.dumps({"namespace": namespace, **entry})
        self._sources[namespace].write([(time.time(), None, entry["arguments"].get("name"), text)])
        logger.info("audit %s", text)
