"""One trace from the caller's span to the workers, as an OTLP receiver gets it.

The callers are processes of their own, since an SDK is set up for a whole process and for good.
"""

import os
import textwrap
from pathlib import Path

import pytest

import aiokt as kt
from support.callers import python, small
from support.otlp import receiving
from support.traced import Instrumented, Plain, rank
from support.web import http_client

pytestmark = pytest.mark.anyio

SCRIPT = """
import asyncio, contextlib
import aiokt as kt
from support.traced import set_up_sdk

tracer = set_up_sdk({endpoint!r}, "web")
front, back = kt.Cls.from_name({front!r}), kt.Cls.from_name({back!r})

async def main():
    with tracer.start_as_current_span("request") as span:
        print(f"{{span.get_span_context().trace_id:032x}}")
{body}

asyncio.run(main())
"""


@pytest.fixture(scope="module")
def receiver():
    with receiving() as receiver:
        yield receiver


@pytest.fixture(scope="module")
async def services(backend):
    return [await kt.cls(Plain, name=name).to_async(small()) for name in ("front", "back")]


@pytest.fixture
def traced(receiver, services, tmp_path):
    """Runs lines inside a span, in a process with an SDK. Gives the trace's id."""

    def run(body, **environment):
        front, back = (service.service_name for service in services)
        body = textwrap.indent(textwrap.dedent(body), " " * 8)
        source = SCRIPT.format(endpoint=receiver.endpoint, front=front, back=back, body=body)
        environment |= {"PYTHONPATH": str(Path(__file__).parents[1])}
        return python(tmp_path, source, env=os.environ | environment).stdout.split()[0]

    return run


def lineages(spans):
    """For each leaf, the spans from the root down to it."""
    by_id = {span.id: span for span in spans}

    def lineage(span):
        return [*lineage(by_id[span.parent]), span] if span.parent else [span]

    leaves = [span for span in spans if span.id not in {other.parent for other in spans}]
    return [lineage(leaf) for leaf in sorted(leaves, key=lambda span: span.start)]


def hops(caller, handle, method):
    service = handle.service_name
    name = f"{service}.{method}"
    return [(caller, name), ("aiokt-gateway", f"route {name}"), (service, f"run {name}")]


def places(spans):
    return [(span.service, span.name) for span in spans]


async def test_one_trace_runs_through_nested_calls(traced, receiver, services):
    front, back = services
    trace = traced("await front.relay(back, 1, async_=True); front.relay_blocking(back, 2)")
    for method, spans in zip(("relay", "relay_blocking"), lineages(receiver.trace(trace, 13)), strict=True):
        expected = [("web", "request"), *hops("web", front, method), *hops(front.service_name, back, "echo")]
        assert places(spans) == expected
        assert [span.start for span in spans] == sorted(span.start for span in spans)
        assert [span.end for span in spans] == sorted((span.end for span in spans), reverse=True)
        assert len({span.attributes["aiokt.request_id"] for span in spans[1:4]}) == 1
        assert not any(span.failed for span in spans)
    assert not await front.has_opentelemetry()


@pytest.mark.parametrize("backend", ["local"], indirect=True)
@pytest.mark.parametrize("opt_in", ["", "http, rpc/dup", "rpc"])
async def test_both_rpc_conventions_are_offered(backend, traced, receiver, services, opt_in):
    service = services[0].service_name
    expected = {"rpc.system.name": "aiokt", "rpc.method": f"{service}/echo" if opt_in else "echo"}
    if opt_in != "rpc":
        expected |= {"rpc.system": "aiokt", "rpc.service": service}
    ((_, *spans),) = lineages(
        receiver.trace(traced("front.echo(1)", OTEL_SEMCONV_STABILITY_OPT_IN=opt_in), 4)
    )
    for span in spans:
        assert {name: value for name, value in span.attributes.items() if name.startswith("rpc.")} == expected


async def test_failures_retries_timeouts_and_streams(traced, receiver):
    trace = traced("""
        with contextlib.suppress(KeyError):
            front.fail.options(retries=1, retry_on=KeyError)()
        assert list(front.count()) == [0, 1, 2]
        with contextlib.suppress(kt.CallTimeout):
            front.hang.options(timeout=3)()
        front.echo(1), front.echo(2)
    """)
    *failures, stream, late, _, _ = lineages(receiver.trace(trace, 19))
    assert len(failures) == 2
    for _, *spans in failures:
        assert [span.attributes["error.type"] for span in spans] == ["KeyError", "_OTHER", "KeyError"]
        assert all(span.failed for span in spans) and "secret" not in repr(spans)
    assert len(stream) == 4 and not any(span.failed for span in stream) and stream[1].end >= stream[3].end
    assert late[1].attributes["error.type"] == "CallTimeout" and late[3].attributes["aiokt.cancelled"]


async def test_every_rank_has_a_span(traced, receiver):
    gang = await kt.fn(rank).to_async(small().distribute("spmd", workers=1, num_proc=2))
    found = lineages(receiver.trace(traced(f"kt.Fn.from_name({gang.service_name!r})()"), 5))
    assert sorted(spans[3].attributes["aiokt.rank"] for spans in found) == [0, 1]


async def test_an_unsampled_trace_exports_nothing(traced, receiver):
    trace = traced("assert front.relay(back, 1) == 1", OTEL_TRACES_SAMPLER="parentbased_always_off")
    assert [span for span in receiver.spans if span.trace == trace] == []  # the SDK flushes at exit


async def test_without_an_sdk_opentelemetry_is_never_imported(services, tmp_path):
    source = f"""
        import sys, aiokt as kt
        kt.Cls.from_name({services[0].service_name!r}).echo(1)
        print("opentelemetry" in sys.modules)
    """
    assert python(tmp_path, source).stdout == "False\n"


@pytest.mark.parametrize("backend", ["local"], indirect=True)  # a pod cannot reach our loopback
async def test_a_workers_own_spans_join(backend, traced, receiver, services):
    own = await kt.cls(Instrumented).to_async(small(), init_args={"endpoint": receiver.endpoint})
    (spans,) = lineages(receiver.trace(traced(f"kt.Cls.from_name({own.service_name!r}).work(back)"), 8))
    assert places(spans[1:]) == [
        *hops("web", own, "work"),
        ("own-sdk", "own work"),
        *hops("own-sdk", services[1], "echo"),
    ]

    async with await http_client(own) as http:
        for traceparent in "nonsense", f"00-{'ab' * 16}-{'cd' * 8}-01":
            reply = await http.post(own.endpoint("work"), json={}, headers={"traceparent": traceparent})
            assert reply.status_code == 200
    (span,) = receiver.trace("ab" * 16, 1)
    assert (span.name, span.parent) == ("own work", "cd" * 8)
