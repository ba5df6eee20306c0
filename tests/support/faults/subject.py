"""The target of the fault runs. It writes each run to a volume first, where no fault can erase it."""

import asyncio
import os
import signal
import uuid
from pathlib import Path

import aiokt as kt


def answer_to(key, index=0):
    return f"{key[::-1]}/{index}"


class Subject:
    def __init__(self, volume, version):
        self.folder = Path(kt.Volume(volume, size="100Mi").path)
        self.record = os.open(self.folder / f"{uuid.uuid4()}.runs", os.O_WRONLY | os.O_CREAT | os.O_APPEND)

    def _note(self, key):
        os.write(self.record, f"{key}\n".encode())

    async def call(self, key, seconds=0):
        self._note(key)
        await asyncio.sleep(seconds)
        return answer_to(key)

    def in_thread(self, key):
        self._note(key)
        return answer_to(key)

    async def reverse(self, key, data):
        self._note(key)
        return data[::-1]

    async def relay(self, key, other, inner_key):
        self._note(key)
        return await other.call(inner_key, 0.05)

    async def stream(self, key, length):
        self._note(key)
        for index in range(length):
            yield answer_to(key, index)

    async def speak(self, key, lines):
        self._note(key)
        for index in range(lines):
            print(answer_to(key, index))
            yield index
            await asyncio.sleep(0.01)

    async def count(self, number):
        """For calls by the million."""
        os.write(self.record, b"#%d\n" % number)
        return -number

    def runs(self):
        for path in self.folder.glob("*.runs"):
            with path.open() as file:
                while lines := file.readlines(2**20):
                    yield "".join(lines).split()

    def connect(self):
        """As the search for deadlocks does, once some nested call has had to wait."""
        from aiokt._blocking import run
        from aiokt._client.client import default_client

        run(default_client()._session())

    async def holdings(self):
        return len(asyncio.all_tasks())

    async def die(self):
        os.kill(os.getpid(), signal.SIGKILL)

    async def freeze(self, seconds):
        script = f"kill -STOP {os.getpid()}; sleep {seconds:.2f}; kill -CONT {os.getpid()}"
        await (await asyncio.create_subprocess_shell(script)).wait()
