"""An OTLP/HTTP receiver on loopback."""

import base64
import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from google.protobuf import json_format
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


def _values(attributes):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in attributes}


def _from_json(body):
    """OTLP's JSON is protobuf's own, except that ids are in hex."""

    def recode(fields):
        ids = fields.keys() & {"traceId", "spanId", "parentSpanId"}
        return fields | {name: base64.b64encode(bytes.fromhex(fields[name])).decode() for name in ids}

    return json_format.ParseDict(json.loads(body, object_hook=recode), ExportTraceServiceRequest())


class Receiver:
    def __init__(self):
        self.spans = []
        self.endpoint = None
        self.refusals = []  # the statuses for the next requests, whose spans are not taken
        self._arrival = threading.Condition()

    def take(self, body, content_type):
        parse = _from_json if content_type == "application/json" else ExportTraceServiceRequest.FromString
        with self._arrival:
            for group in parse(body).resource_spans:
                self.spans += [
                    SimpleNamespace(
                        name=span.name,
                        service=_values(group.resource.attributes)["service.name"],
                        trace=span.trace_id.hex(),
                        id=span.span_id.hex(),
                        parent=span.parent_span_id.hex(),
                        start=span.start_time_unix_nano,
                        end=span.end_time_unix_nano,
                        failed=span.status.code == span.status.STATUS_CODE_ERROR,
                        attributes=_values(span.attributes),
                    )
                    for scope in group.scope_spans
                    for span in scope.spans
                ]
            self._arrival.notify_all()

    def trace(self, trace_id, count):
        """The spans of a trace, once there are `count` of them."""

        def found():
            return [span for span in self.spans if span.trace == trace_id]

        with self._arrival:
            self._arrival.wait_for(lambda: len(found()) >= count, timeout=60)
            assert len(found()) == count, [span.name for span in found()]
            return found()


@contextlib.contextmanager
def receiving():
    receiver = Receiver()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            status = receiver.refusals.pop(0) if receiver.refusals else 200
            if status == 200 and self.path == "/v1/traces":
                receiver.take(body, self.headers["Content-Type"])
            self.send_response(status)
            self.send_header("Content-Length", "0")
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        receiver.endpoint = f"http://127.0.0.1:{server.server_port}/v1/traces"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield receiver
        finally:
            server.shutdown()
