"""A client's session, through a proxy in front of the local gateway: drops, tokens and TLS."""

import asyncio
import ssl
import subprocess
from urllib.parse import urlsplit

import pytest

import aiokt as kt
from aiokt._client.connection import session as sessions
from aiokt.wire.codecs.failures import pack_failure
from aiokt.wire.protocol.frames import CALL, ERROR
from support.callers import in_mode, session_of, small
from support.cutter import Cutter

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
def direct(callees):
    kit = kt.cls(callees.Kit, name="sessions").to(small())
    yield in_mode(kit, awaitable=True)
    kit.teardown()


@pytest.fixture
async def address(direct):
    return (await session_of(direct)).address


@pytest.fixture
async def cutter(address):
    async with Cutter(urlsplit(address.url).port) as cutter:
        yield cutter


@pytest.fixture
async def kit(cutter, address):
    async with kt.AsyncClient(url=cutter.url, token=address.token) as client:
        yield await kt.Cls.from_name_async("sessions", client=client)


async def unlinked(session):
    while session.trusted_until:  # noqa: ASYNC110
        await asyncio.sleep(0.001)


async def test_calls_and_streams_resume_with_nothing_lost_or_repeated(kit, cutter):
    async def stream():
        return [item async for item in kit.count(10_000)]

    cutter.cut_every = 600_000
    value = bytes(range(256)) * 10_000
    marks, items, echoed = await asyncio.gather(
        kit.flaky.map(["cut"] * 5000, [0] * 5000), stream(), kit.echo(value)
    )
    assert sorted(marks) == list(range(1, 5001))
    assert items == list(range(10_000)) and echoed == value
    assert cutter.connections > 4


@pytest.mark.parametrize("how", ["refused", "silent", "expired"])
async def test_a_lost_session_tells_sent_calls_from_unsent_ones(kit, direct, cutter, how):
    session = await session_of(kit)
    sent = asyncio.create_task(kit.hold(how))
    await direct.until(f"{how} started")
    session.welcome["window"] = 30 if how == "expired" else 0.5
    cutter.admitting = False
    cutter.cut()
    await unlinked(session)
    unsent = asyncio.create_task(kit.mark(f"{how} unsent"))
    await asyncio.sleep(0)
    if how == "refused":
        cutter.refuse()
    elif how == "expired":
        session._dialer._session = "one that the gateway does not know"
        cutter.admitting = True
    with pytest.raises(kt.CallLost):
        await sent
    if how == "expired":  # there is a gateway, so a call that never left moves to a new session
        await unsent
    else:
        with pytest.raises(kt.GatewayUnavailable):
            await unsent
    cutter.admitting = True
    if how == "refused":
        await cutter.listen()
    assert await kit.times(f"{how} unsent") == (1 if how == "expired" else 0)


@pytest.mark.parametrize("survived", [True, False])
async def test_a_call_after_the_loop_stood_still_is_not_lost(kit, cutter, survived):
    session = await session_of(kit)
    if not survived:
        session._dialer._session = "one that the gateway does not know"
        cutter.cut()
    session.trusted_until -= 3600
    session._watch.cancel()
    session.loop.call_soon(session._renew_trust)  # the timer is overdue
    assert await kit.mark(f"stood still {survived}") == 1
    assert (await session_of(kit) is session) == survived


async def test_a_long_wait_for_the_gateway_is_told_of_once(kit, direct, cutter, monkeypatch):
    told = []
    monkeypatch.setattr(sessions, "_SAY_SO_AFTER", 0)
    monkeypatch.setattr(sessions, "notice", told.append)
    held = asyncio.create_task(kit.hold("told"))
    await direct.until("told started")
    cutter.admitting, before = False, cutter.connections
    cutter.cut()
    while cutter.connections < before + 3:  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    held.cancel()
    cutter.admitting = True
    await direct.until("told cancelled")
    assert len(told) == 1 and cutter.url in told[0] and "120 s" in told[0]


async def test_a_map_pauses_while_the_gateway_is_away(kit, cutter):
    session = await session_of(kit)
    cutter.refuse()
    await session.task
    mapped = asyncio.ensure_future(kit.echo.map(range(50)))
    for _ in range(2):
        with pytest.raises(kt.GatewayUnavailable, match="cannot reach"):
            await kit.echo()
    await cutter.listen()
    assert await mapped == list(range(50))


async def test_closing_a_client_cancels_its_calls(address, direct):
    async with kt.AsyncClient(url=address.url, token=address.token) as client:
        kit = await kt.Cls.from_name_async("sessions", client=client)
        held = asyncio.create_task(kit.hold("closing"))
        await direct.until("closing started")
    with pytest.raises(kt.CallLost, match="closed"):
        await held
    async with asyncio.timeout(25):  # before the session would have expired
        await direct.until("closing cancelled")


async def test_a_wrong_token_is_refused_at_once(cutter):
    with pytest.raises(kt.AuthError):
        await kt.AsyncClient(url=cutter.url, token="wrong").services()
    assert cutter.connections == 1


async def test_the_configured_token_goes_only_to_the_configured_gateway(cutter, address, monkeypatch):
    monkeypatch.setenv("AIOKT_API_URL", address.url)
    monkeypatch.setenv("AIOKT_TOKEN", address.token)
    monkeypatch.setenv("http_proxy", cutter.url)  # loopback goes around it
    async with kt.AsyncClient() as client:
        assert (await client.status("sessions")).state == "ready"
    with pytest.raises(kt.AuthError, match="needs a token"):
        await kt.AsyncClient(url=cutter.url).services()
    assert cutter.connections == 0


async def test_a_call_that_never_started_is_sent_again(kit, monkeypatch):
    caller, refusals = (await session_of(kit)).caller, [pack_failure(kt.GatewayUnavailable("stopping"))] * 2
    send = caller.send

    def refuse_twice(frame):
        if frame[0] == CALL and refusals:
            asyncio.get_running_loop().call_soon(caller.deliver, [ERROR, frame[1], True, refusals.pop()])
        else:
            send(frame)

    monkeypatch.setattr(caller, "send", refuse_twice)
    assert await kit.mark("unstarted") == 1 and not refusals


@pytest.fixture(params=["self-signed", "issued"])
def certificate(request, tmp_path):
    """What to trust, and the server's chain and key. They are as plain as `openssl req` makes them."""

    def openssl(words):
        subprocess.run(["openssl", *words.split()], cwd=tmp_path, check=True, capture_output=True)

    new, names = "req -newkey rsa:2048 -nodes", "subjectAltName=IP:127.0.0.1"
    served = tmp_path / "gateway.pem", tmp_path / "gateway.key"
    if request.param == "self-signed":
        openssl(f"{new} -x509 -subj /CN=gateway -addext {names} -keyout gateway.key -out gateway.pem")
        return served[0], served
    (tmp_path / "names").write_text(names)
    openssl(f"{new} -x509 -subj /CN=ca -keyout ca.key -out ca.pem")
    openssl(f"{new} -subj /CN=gateway -keyout gateway.key -out request")
    openssl("x509 -req -in request -extfile names -CA ca.pem -CAkey ca.key -set_serial 1 -out gateway.pem")
    return tmp_path / "ca.pem", served


async def test_https_trusts_only_the_ca_file(address, certificate, monkeypatch):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    trusted, served = certificate
    tls.load_cert_chain(*served)
    async with Cutter(urlsplit(address.url).port, tls) as front:
        with pytest.raises(kt.GatewayUnavailable, match="certificate"):
            await kt.AsyncClient(url=front.url, token=address.token).services()
        monkeypatch.setenv("AIOKT_CA_FILE", str(trusted))
        async with kt.AsyncClient(url=front.url, token=address.token) as client:
            assert (await client.status("sessions")).endpoint.startswith(front.url)
