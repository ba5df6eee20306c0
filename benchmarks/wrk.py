"""Loading an HTTP endpoint with wrk."""

import json
import math
import subprocess
import urllib.request
from pathlib import Path

from benchmarks.loads import WrongAnswer, expect
from benchmarks.systems import Endpoint

_BODY = '{"args": [7]}'
_SCRIPT = """
wrk.method = "POST"
wrk.body = {body}
{headers}
function done(summary)
  local e = summary.errors
  local failed = e.connect + e.read + e.write + e.status + e.timeout
  io.write(string.format("\\n%d %d %d\\n", summary.requests, summary.duration, failed))
end
"""


def load(endpoint: Endpoint, seconds: float, script: Path) -> tuple[int, float]:
    """Gives the requests answered and the seconds that they took. One body is checked, and every status."""
    headers = {"Content-Type": "application/json", **endpoint.headers}
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(urllib.request.Request(endpoint.url, _BODY.encode(), headers), timeout=60) as response:
        expect(json.load(response), 7)
    lines = (f"wrk.headers[{json.dumps(name)}] = {json.dumps(value)}" for name, value in headers.items())
    script.write_text(_SCRIPT.format(body=json.dumps(_BODY), headers="\n".join(lines)))
    command = ["wrk", "-t1", "-c100", f"-d{math.ceil(seconds)}s", "--timeout", "30s", "-s", str(script)]
    report = subprocess.check_output([*command, endpoint.url], text=True, timeout=seconds + 60)
    requests, microseconds, failed = map(int, report.split()[-3:])
    if failed:
        raise WrongAnswer(f"{failed} requests failed, and {requests} were answered")
    return requests, microseconds / 1e6
