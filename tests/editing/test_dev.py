"""`kt dev` deploys at each save."""

import signal
import subprocess
import sys

import aiokt as kt

MODEL = """
class Model:
    def __init__(self):
        self.calls = 0

    def count(self):
        self.calls += 1
        print("counted", self.calls)
        return ["v1", self.calls]
"""


def test_dev(project):
    def save(source):
        (draft := project.root.parent / "draft").write_text(source)
        draft.replace(project.root / "edited.py")

    save(MODEL)
    command = [sys.executable, "-m", "aiokt.cli", "dev", "edited.py:Model", "--name", "developed"]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, cwd=project.root, text=True, **streams) as dev:

        def shows(text):
            return any(text in line for line in dev.stdout)

        try:
            assert shows("serves revision 1")
            model = kt.Cls.from_name("developed")
            assert model.count() == ["v1", 1] and shows("counted 1")
            save(MODEL + "(")
            assert shows("SyntaxError")
            save(MODEL.replace("v1", "v2"))
            assert shows("serves revision 2")
            assert model.count() == ["v2", 2] and shows("counted 2")
            dev.send_signal(signal.SIGINT)
            assert (dev.stdout.read(), dev.wait()) == ("", 130)
        finally:
            dev.kill()
