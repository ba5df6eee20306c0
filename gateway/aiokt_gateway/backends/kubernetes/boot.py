"""The first program in a service's pod: fetch the runtime from the gateway, then become the pod server.

Its source is part of the pod's command, so it has only the standard library, and a later gateway
must go on answering it.
"""

import hashlib
import hmac
import http.client
import io
import json
import os
import shutil
import ssl
import sys
import time
import zipfile
from importlib.machinery import EXTENSION_SUFFIXES

SERVE = (
    "import os, runpy, sys; sys.path.insert(0, os.environ['AIOKT_POD_RUNTIME']); "
    "runpy.run_module('aiokt_pod', run_name='__main__', alter_sys=True)"
)


def sign(credential: str, *words: str) -> str:
    return hmac.new(credential.encode(), ":".join(words).encode(), "sha256").hexdigest()


def connect(gateway: str, trust: str) -> http.client.HTTPConnection:
    """The file `trust` is there for as long as the gateway serves TLS. No proxy is ever used."""
    if not os.path.exists(trust):
        return http.client.HTTPConnection(gateway, timeout=2)
    context = ssl.create_default_context(cafile=trust)
    context.verify_flags = ssl.VERIFY_X509_PARTIAL_CHAIN
    return http.client.HTTPSConnection(gateway, timeout=2, context=context)


def fetch(connection: http.client.HTTPConnection, namespace: str, service: str, credential: str) -> bytes:
    """Each end proves that it has the credential, and neither sends it."""
    nonce = os.urandom(16).hex()
    headers = {
        "X-Aiokt-Challenge": nonce,
        "X-Aiokt-Proof": sign(credential, "fetch", nonce),
        "X-Aiokt-Abi": EXTENSION_SUFFIXES[0],
    }
    try:
        connection.connect()
        connection.sock.settimeout(60)
        connection.request("GET", f"/_/runtime/{namespace}/{service}", headers=headers)
        response = connection.getresponse()
        archive = response.read()
    finally:
        connection.close()
    if response.status != 200:
        raise OSError(f"it answered {response.status}")
    proof = sign(credential, "runtime", nonce, hashlib.sha256(archive).hexdigest())
    if not hmac.compare_digest(proof.encode(), response.getheader("X-Aiokt-Proof", "").encode()):
        raise OSError("what it sent does not match its signed hash")
    return archive


def fetch_patiently(gateway: str, trust: str) -> bytes:
    identity = [os.environ[name] for name in ("POD_NAMESPACE", "KT_SERVICE_NAME", "AIOKT_POD_CREDENTIAL")]
    deadline = time.monotonic() + 120
    pause = 0.1
    while True:
        try:
            return fetch(connect(gateway, trust), *identity)
        except (OSError, http.client.HTTPException) as error:
            problem = f"Cannot fetch the aiokt runtime from the gateway at {gateway}: {error}"
        if time.monotonic() > deadline:
            sys.exit(f"{problem}. A network policy may be in the way.")
        print(problem, file=sys.stderr, flush=True)
        time.sleep(pause)
        pause = min(pause * 2, 3)  # aiokt's own backoff is in what this fetches


def link_files(source: str, target: str) -> None:
    os.makedirs(target, exist_ok=True)
    for name in os.listdir(source):
        if not name.startswith("..") and not os.path.lexists(link := os.path.join(target, name)):
            os.symlink(os.path.join(source, name), link)


def main() -> None:
    boot = json.loads(os.environ.pop("AIOKT_POD_BOOT"))
    archive = fetch_patiently(boot["gateway"], boot["trust"])
    # A restarted container has lost what image steps did to its files, so it must not find them cached.
    for name in set(os.listdir(boot["scratch"])) - {"blobs"}:
        for folder, _, _ in os.walk(left := os.path.join(boot["scratch"], name)):
            if not os.access(folder, os.W_OK) and os.stat(folder).st_uid == os.getuid():  # a mount's
                os.chmod(folder, 0o700)
        shutil.rmtree(left, ignore_errors=True)
    run = os.path.join(boot["scratch"], os.urandom(4).hex())
    os.environ["AIOKT_POD_BLOBS"] = os.path.join(boot["scratch"], "blobs")
    os.environ["AIOKT_POD_DIR"] = os.path.join(run, "pod")
    os.environ["AIOKT_POD_RUNTIME"] = os.path.join(run, "runtime")
    os.makedirs(os.environ["AIOKT_POD_DIR"])
    zipfile.ZipFile(io.BytesIO(archive)).extractall(os.environ["AIOKT_POD_RUNTIME"])
    for source, target in boot["links"].items():
        link_files(source, target)
    os.execv(sys.executable, [sys.executable, "-P", "-c", SERVE])


if __name__ == "__main__":
    main()
