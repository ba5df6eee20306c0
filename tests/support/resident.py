"""A service that describes the pod it lives in, and can get that pod killed."""

import contextlib
import getpass
import os
import shutil
import socket
import time
from pathlib import Path


class Resident:
    def __init__(self, word="hello"):
        self.word = word

    def say(self):
        return self.word, os.environ["POD_NAME"]

    def surroundings(self):
        (Path.home() / "note").write_text("HOME can be written")
        return {
            "directory": os.getcwd(),
            "env": dict(os.environ),
            "shm": shutil.disk_usage("/dev/shm").total,
            "user": (os.getuid(), getpass.getuser()),
            "token": Path("/var/run/secrets/kubernetes.io/serviceaccount/token").exists(),
        }

    def resolve(self, host):
        for _ in range(60):  # The cluster's DNS follows its pods with a delay.
            with contextlib.suppress(socket.gaierror):
                return socket.gethostbyname(host)
            time.sleep(1)

    def hold(self):
        yield os.environ["POD_NAME"]
        time.sleep(120)

    def fill_memory(self):
        return len(b"x" * 2**30)
