"""A two-node Ray cluster in a gang's pods."""

import importlib.util
import json
import os

import psutil
import pytest

import aiokt as kt
from support.callers import run_script
from support.mischief import Fragile

HAS_RAY = importlib.util.find_spec("ray") is not None
SEALED = os.environ.get("AIOKT_TEST_RAY") == "1"

SCRIPT = """
    import json, os, subprocess, sys, urllib.request
    import aiokt as kt
    import helper

    def visit():
        return os.environ["NODE_RANK"], helper.word(), [os.getpid(), os.getppid()]

    class Driver:
        def __init__(self):
            import ray
            ray.init()

        def on_every_node(self):
            import ray
            task = ray.remote(visit)
            places = [{f"node:{address}": 0.01} for address in kt.distributed.pod_ips()]
            return ray.get([task.options(resources=place).remote() for place in places])

        def crash(self):
            os._exit(1)

    if __name__ == "__main__":
        with kt.cls(Driver).ephemeral(kt.Compute().distribute("ray", workers=2)) as driver:
            visits = driver.on_every_node()
            command = [sys.executable, "-m", "aiokt.cli", "ray-dashboard", driver.service_name, "--json"]
            done = subprocess.run(command, capture_output=True, text=True)
            url, token = json.loads(done.stdout)["url"], done.stderr.split()[-1]
            request = urllib.request.Request(url + "api/version", None, {"Authorization": f"Bearer {token}"})
            assert "ray_version" in json.load(urllib.request.urlopen(request))
            try:
                driver.crash()
            except kt.WorkerCrashed:
                visits += driver.on_every_node()
        print(json.dumps(visits))
"""


@pytest.mark.skipif(
    not (HAS_RAY and SEALED),
    reason="needs ray[default], which looks for outside hosts: set AIOKT_TEST_RAY=1 with only loopback",
)
@pytest.mark.timeout(400)
def test_tasks_run_the_projects_code_on_both_nodes_which_end_with_their_pods(tmp_path):
    files = {"main.py": SCRIPT, "helper.py": "def word(): return 'shipped'"}
    visits = json.loads(run_script(tmp_path, files, timeout=None).stdout.splitlines()[-1])
    assert [visit[:2] for visit in visits] == [["0", "shipped"], ["1", "shipped"]] * 2
    pids = {pid for visit in visits for pid in visit[2]}
    left = [each for each in psutil.process_iter() if each.pid in pids]
    assert [each for each in psutil.wait_procs(left, 30)[1] if each.status() != psutil.STATUS_ZOMBIE] == []


@pytest.mark.skipif(HAS_RAY, reason="needs ray to be absent")
def test_without_ray_the_deploy_says_how_to_get_it():
    with pytest.raises(kt.StartupError, match=r"Ray is not installed.*pip_install"):
        kt.cls(Fragile).ephemeral(kt.Compute().distribute("ray", workers=1)).__enter__()
