"""Fills the small disk that AIOKT_HOME is on under a working gateway, and checks that nothing was lost."""

import asyncio
import contextlib
import errno
import os
import signal
from pathlib import Path

import aiokt as kt


class Keeper:
    def __init__(self, version):
        self.version = version
        self.holding, self.released = asyncio.Event(), asyncio.Event()

    async def echo(self, value):
        return self.version, value

    def variable(self, name):
        return os.environ[name]

    async def hold(self):
        self.holding.set()
        await self.released.wait()
        return bytes(500_000)

    async def until_holding(self):
        await self.holding.wait()

    async def release(self):
        self.released.set()


@contextlib.contextmanager
def filled(path):
    with open(path, "wb", buffering=0) as ballast:
        try:
            while True:
                ballast.write(bytes(4096))
        except OSError as error:
            assert error.errno == errno.ENOSPC
    try:
        yield
    finally:
        path.unlink()


def refused(what, change):
    try:
        change()
    except kt.Error as error:
        print(f"{what}: {error}")
    else:
        raise AssertionError(f"{what} was accepted, with no room to keep it")


def deploy(version, **options):
    return kt.cls(Keeper).to(kt.Compute(**options), init_args={"version": version}, stream_logs=False)


def main(home):
    deploy(1)
    keeper = deploy(2)
    kt.Secret("kept", values={"KEY": "old"}).create()
    ended, running = keeper.echo.spawn("before"), keeper.hold.spawn()
    assert ended.result() == (2, "before")
    keeper.until_holding()

    with filled(home / "ballast"):
        refused("a first gateway", lambda: asyncio.run(LocalLocator(home / "other").locate("default")))
        refused("new files", lambda: deploy(3))
        refused("a record", lambda: deploy(1))
        refused("a job", lambda: keeper.echo.spawn(bytes(500_000)))
        refused("a secret", kt.Secret("kept", values={"KEY": "new"}, override=True).create)
        keeper.release()
        assert keeper.echo("meanwhile") == (2, "meanwhile")
        LocalHome(home).gateway().process.kill()
        assert keeper.echo("adopted") == (2, "adopted")

    assert running.result() == bytes(500_000)
    assert (running.status(), running.attempts) == ("succeeded", 1)
    assert ended.result() == (2, "before")
    assert keeper.echo("after") == (2, "after")
    keeper = deploy(3, secrets=["kept"])
    assert keeper.echo.spawn("at last").result() == (3, "at last")
    assert keeper.variable("KEY") == "old"

    running = keeper.hold.spawn()
    keeper.until_holding()
    leaving = LocalHome(home).gateway().process
    leaving.signal(signal.SIGTERM)
    assert leaving.wait(60)
    with filled(home / "ballast"):  # the jobs' store was closed, and takes room to open
        keeper.release()
    assert (running.result(timeout=30), running.status(), running.attempts) == (
        bytes(500_000),
        "succeeded",
        1,
    )
    assert keeper.echo.spawn("again").result() == (3, "again")


if __name__ == "__main__":
    from aiokt._client.connection.local import LocalLocator, stop_gateway
    from aiokt.wire.host.home import LocalHome

    try:
        main(Path(os.environ["AIOKT_HOME"]))
    finally:
        stop_gateway(Path(os.environ["AIOKT_HOME"]))
