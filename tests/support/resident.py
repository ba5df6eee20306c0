"""A service that describes the pod it lives in, and can get that pod killed."""

import contextlib
import getpass
import json
import os
import shutil
import socket
import threading
import time
import urllib.request
from pathlib import Path


class Resident:
    def __init__(self, word="hello"):
        self.word = word
        self.released = threading.Event()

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

    def until_released(self, seconds=120):
        released = self.released
        yield os.environ["POD_NAME"]
        released.wait(seconds)
        yield "released"

    def name_once_released(self):
        return self.released.wait(120) and os.environ["POD_NAME"]

    def release(self):
        released, self.released = self.released, threading.Event()
        released.set()

    def gateway_health(self):
        """Through the gateway's Service, on a new connection."""
        with urllib.request.urlopen(os.environ["AIOKT_API_URL"] + "/health", timeout=10) as response:
            return json.load(response)["status"]

    def fill_memory(self):
        return len(b"x" * 2**30)
