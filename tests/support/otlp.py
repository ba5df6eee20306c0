"""An OTLP/HTTP receiver on loopback."""

import contextlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


def _values(attributes):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in attributes}


class Receiver:
    def __init__(self):
        self.spans = []
        self.endpoint = None
        self._arrival = threading.Condition()

    def take(self, body):
        with self._arrival:
            for group in ExportTraceServiceRequest.FromString(body).resource_spans:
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
            receiver.take(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200)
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
