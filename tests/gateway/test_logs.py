"""The gateway's own log."""

import json
import signal
from datetime import datetime

from support.command import Kt


def test_the_gateway_logs_json(tmp_path):
    command = Kt(tmp_path, AIOKT_HOME=str(tmp_path / "home"))
    with command.started("gateway", "--port", "0", "--json-logs") as gateway:
        first = gateway.stderr.readline()
        gateway.send_signal(signal.SIGTERM)
        entries = [json.loads(line) for line in (first, *gateway.stderr)]
    assert "local backend" in entries[0]["message"] and entries[-1]["message"] == "draining"
    for entry in entries:
        assert entry.keys() == {"time", "level", "logger", "message"}
        assert datetime.fromisoformat(entry["time"]).tzinfo
