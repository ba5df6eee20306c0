"""A pod server lets in only who proves its service's credential. No token opens it, of any scope."""

import httpx
import pytest

from aiokt.wire.calls.operations import PEER
from aiokt.wire.errors import AuthError
from aiokt.wire.transport.dial import CHANNEL_PATH, dial
from aiokt.wire.transport.sessions import CHALLENGE_HEADER, proof
from aiokt_gateway.control.loader import service_token
from aiokt_pod.data.serving import PodData
from aiokt_pod.pod import Pod
from aiokt_pod.server import ROUTES
from aiokt_pod.settings import PodSettings
from aiokt_pod.supervisor.replays import ReplayStore
from aiokt_pod.supervisor.worker_supervisor import PodContext
from support.pods import CREDENTIAL, NAME, running_pod
from support.strangers import sole_answer

pytestmark = pytest.mark.anyio

COUNTER = "calls = []\ndef f(): calls.append(1); return len(calls)"
OWN_TOKEN = service_token("service", CREDENTIAL)
ROLE = f"gateway:{NAME}"
# Each gives a hello for this connection's challenge.
STRANGERS = {
    "nothing": lambda _: {},
    "the service's token": lambda _: {"token": OWN_TOKEN},
    "a proof made with that token": lambda challenge: {"proof": proof(OWN_TOKEN, ROLE, challenge)},
    "the credential itself": lambda _: {"proof": CREDENTIAL},
    "another service's or a former credential": lambda challenge: {"proof": proof("other", ROLE, challenge)},
    "a proof for another pod": lambda challenge: {"proof": proof(CREDENTIAL, "gateway:pod-1", challenge)},
    "a proof for another connection": lambda _: {"proof": proof(CREDENTIAL, ROLE, "earlier")},
    "a pod's proof": lambda challenge: {"proof": proof(CREDENTIAL, f"pod:{NAME}", challenge)},
    "a proof that is no text": lambda _: {"proof": [None]},
}


@pytest.fixture(scope="module")
async def pod(tmp_path_factory):
    async with running_pod(tmp_path_factory.mktemp("pod")) as pod:
        await pod.deploy(COUNTER, "f")
        yield pod


@pytest.fixture(scope="module")
async def operations(tmp_path_factory):
    directory = str(tmp_path_factory.mktemp("idle"))
    settings = PodSettings.take_from(
        {"POD_NAME": "x", "AIOKT_POD_CREDENTIAL": "x", "AIOKT_POD_DIR": directory}
    )
    idle = Pod(
        settings,
        PodContext(
            tasks=None, spawner=None, logs=None, replays=ReplayStore(settings.directory), on_change=None
        ),
        PodData(settings, own_grant="x"),
    )
    return [*idle.operations, *idle.jobs.operations]


@pytest.mark.parametrize("resuming", [False, True])
@pytest.mark.parametrize("stranger", STRANGERS)
async def test_no_call_or_operation_runs_for_a_stranger(pod, operations, stranger, resuming):
    before = await pod.call("")
    link, headers = await dial(pod.url)
    hello = STRANGERS[stranger](headers[CHALLENGE_HEADER]) | {"challenge": "c"}
    if resuming:
        hello["session"] = pod.dialer._session
    error = await sole_answer(link, hello, [("service", "", {}), *((PEER, name, {}) for name in operations)])
    assert type(error) is AuthError and CREDENTIAL not in str(error)
    assert await pod.call("") == before + 1


async def test_plain_http_tells_only_whether_it_is_well(pod, operations):
    answers = {}
    headers = {"Authorization": f"Bearer {OWN_TOKEN}", "Origin": "http://page.invalid"}
    async with httpx.AsyncClient(base_url=pod.url, headers=headers, trust_env=False) as http:
        for path in [*ROUTES, "/", "/f", "/metrics", *(f"/_/api/default/{name}" for name in operations)]:
            reply = await http.get(path)
            assert "access-control-allow-origin" not in reply.headers
            if reply.status_code != 404:
                answers[path] = reply.text if reply.is_success else reply.status_code
        assert (await http.post("/f", json={})).status_code == 400
    assert answers == {"/health": "healthy\n", "/ready": "ready\n", CHANNEL_PATH: 426}


async def test_a_wrong_credential_is_refused_and_harms_no_session(pod):
    with pytest.raises(AuthError):
        await pod.connect("wrong")
    assert await pod.operate("exec", command="echo out; echo err >&2; exit 3") == [3, "out\n", "err\n"]
