"""`kt notebook`, with a server that takes JupyterLab's settings in its place."""

import httpx

from support.trees import write_tree

SERVER = """
class ServerWebApplication:
    def find_handler(self, request):
        return request.path
"""
LAB = """
import http.server, json, os, sys, types
from jupyter_server.serverapp import ServerWebApplication

def main():
    options = dict(word.split("=") for word in sys.argv[1:] if "=" in word)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            path = ServerWebApplication().find_handler(types.SimpleNamespace(path=self.path, uri=self.path))
            wanted = f"{options['--ServerApp.base_url']}lab?token={os.environ['JUPYTER_TOKEN']}"
            self.send_response(200 if path == wanted else 403)
            self.end_headers()
            self.wfile.write(json.dumps([os.getpid(), os.listdir()]).encode())

    http.server.HTTPServer((options["--ip"], int(options["--port"])), Handler).serve_forever()
"""


def test_it_has_the_project_and_a_token_and_opens_again_as_it_is(kt, tmp_path_factory):
    libraries = tmp_path_factory.mktemp("libraries")
    write_tree(libraries, {"jupyter_server/serverapp.py": SERVER, "jupyterlab/labapp.py": LAB})
    write_tree(kt.directory, {"pyproject.toml": "", "mine.py": ""})
    kt = kt.using(PYTHONPATH=str(libraries))
    url = kt.json("notebook")["url"]
    answer = httpx.get(url, timeout=None).raise_for_status().json()
    assert "mine.py" in answer[1]
    assert kt.json("notebook")["url"] == url
    assert httpx.get(url, timeout=None).json() == answer
    kt("teardown", "notebook", "--yes")
