"""Commands as services: servers on a port, and one-offs."""

import asyncio
import socket

import pytest

import aiokt as kt
from support.callers import small
from support.web import Web

pytestmark = pytest.mark.anyio

SERVER = """
import http.server, json, os, sys

import aiokt as kt

assert kt.app(port=1) is None


class Handler(http.server.SimpleHTTPRequestHandler):
    probes = 0

    def do_GET(self):
        if self.path == "/exit":
            os._exit(7)
        elif self.path == "/hang-up":
            return
        elif self.path in ("/who", "/ready"):
            Handler.probes += self.path == "/ready"
            self.send_response(200 if Handler.probes >= 3 else 503)
            self.end_headers()
            self.wfile.write(json.dumps({"pid": os.getpid(), "pod": os.environ["POD_NAME"]}).encode())
        else:
            super().do_GET()

    def log_message(self, *_):
        pass


port = int(sys.argv[1] if sys.argv[1:] else os.environ["PORT"])
http.server.ThreadingHTTPServer(("127.0.0.1", port), Handler).serve_forever()
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    root = tmp_path_factory.mktemp("project")
    (root / "requirements.txt").touch()
    (root / "site" / "folder").mkdir(parents=True)
    (root / "site" / "folder" / "index.html").write_text("the index")
    (root / "site" / "server.py").write_text(SERVER)
    return root / "site"


@pytest.fixture(scope="module")
async def server(backend, project, free_tcp_port_factory):
    app = kt.App(["python", "server.py"], "files", free_tcp_port_factory(), "/ready", directory=project)
    return await app.to_async(small(replicas=2))


async def test_every_replica_serves_once_its_health_check_passes(server):
    async with (await Web.of(server)).client() as http:
        responses = [await http.get("/who") for _ in range(20)]
    assert {response.status_code for response in responses} == {200}
    assert len({response.json()["pod"] for response in responses}) == 2


async def test_it_runs_in_its_directory_and_redirects_stay_under_the_prefix(server):
    web = await Web.of(server)
    async with web.client() as http:
        assert (await http.get("/folder")).headers["location"].endswith(f"{web.prefix}/folder/")
        assert (await http.get("/folder/")).text == "the index"
        head = await http.head("/folder/")
        assert (head.headers["content-length"], head.content) == ("9", b"")
        assert (await http.get("/absent")).status_code == 404
        assert (await http.get("/hang-up")).status_code == 502


async def test_a_server_that_exits_is_started_again(backend, project, free_tcp_port):
    app = kt.App(["python", "server.py"], "mortal", free_tcp_port, "ready", directory=project)
    async with app.ephemeral(small()) as mortal, (await Web.of(mortal)).client() as http:
        before = (await http.get("/who")).json()
        assert (await http.get("/exit")).status_code == 502
        async with asyncio.timeout(120):  # a request may reach the worker just before it goes
            while (response := await http.get("/who")).status_code == 502:
                pass
        assert response.json()["pid"] != before["pid"]


async def test_a_command_runs_to_its_exit_code(backend, tmp_path):
    (tmp_path / "job.py").write_text("raise SystemExit(4)")
    async with kt.App(["python", "job.py"], directory=tmp_path).ephemeral(small()) as job:
        assert await job.wait() == 4
        assert job.endpoint("/x") == f"{job.base_endpoint}/http/x"


async def test_a_one_off_gives_its_output_and_its_code_and_runs_once(backend, project):
    script = "sleep 0.2; printf 'the last line'; exit 3"
    async with kt.App(["sh", "-c", script], "one-off", directory=project).ephemeral(small()) as job:
        assert [await job.wait(), await job.wait()] == [3, 3]
        async with kt.AsyncClient() as client:
            lines = [line.text async for line in client.logs(job.service_name)]
        assert lines.count("the last line") == 1
        async with (await Web.of(job)).client() as http:
            response = await http.get("/")
        assert (response.status_code, "no port" in response.text) == (404, True)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (["no-such-program"], "cannot be run"),
        (["sh", "-c", "exit 4"], "exited with code 4 before it answered"),
    ],
)
async def test_a_server_that_cannot_start_fails_the_deploy(backend, project, free_tcp_port, command, message):
    with pytest.raises(kt.StartupError, match=message):
        await kt.App(command, "broken", free_tcp_port, directory=project).to_async(small())


async def test_a_fixed_port_that_is_taken_is_refused_and_not_mistaken_for_the_app(backend, project):
    if backend != "local":
        pytest.skip("a pod has its ports to itself")
    with socket.create_server(("127.0.0.1", 0)) as stranger:
        port = stranger.getsockname()[1]
        app = kt.App(["python", "server.py", str(port)], "clash", port, directory=project)
        with pytest.raises(kt.StartupError, match=r"is taken .* must listen on \$PORT"):
            await app.to_async(small())
