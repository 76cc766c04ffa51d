"""An OpenTelemetry collector on loopback, which decodes what it is sent over gRPC or HTTP."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)

TRACE, CALLER = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
TRACEPARENT = f"00-{TRACE}-{CALLER}-01"


def _values(attributes):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in attributes}


class Collector:
    def __init__(self):
        self.spans = []
        self.status = 200  # over HTTP
        self.called = threading.Event()
        self.may_answer = threading.Event()
        self.may_answer.set()

    def named(self, name):
        return [span for span in self.spans if span.name == name]

    def children(self, parent):
        return [span for span in self.spans if (span.trace, span.parent) == (parent.trace, parent.id)]

    def _take(self, request, context=None):
        self.spans += [
            SimpleNamespace(
                name=span.name,
                service=_values(batch.resource.attributes)["service.name"],
                trace=span.trace_id.hex(),
                id=span.span_id.hex(),
                parent=span.parent_span_id.hex(),
                start_ns=span.start_time_unix_nano,
                end_ns=span.end_time_unix_nano,
                attributes=_values(span.attributes),
                error=span.status.message,
            )
            for batch in request.resource_spans
            for scope in batch.scope_spans
            for span in scope.spans
        ]
        return ExportTraceServiceResponse()

    @contextmanager
    def over_grpc(self):
        import grpc
        from opentelemetry.proto.collector.trace.v1.trace_service_pb2_grpc import add_TraceServiceServicer_to_server

        with ThreadPoolExecutor(1) as pool:
            server = grpc.server(pool)
            add_TraceServiceServicer_to_server(SimpleNamespace(Export=self._take), server)
            port = server.add_insecure_port("127.0.0.1:0")
            server.start()
            try:
                yield f"127.0.0.1:{port}"
            finally:
                server.stop(0).wait()

    @contextmanager
    def over_http(self):
        collector = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                collector.called.set()
                collector.may_answer.wait()
                status = collector.status if self.path == "/v1/traces" else 404
                if status == 200:
                    collector._take(ExportTraceServiceRequest.FromString(body))
                self.send_response(status)
                self.send_header("Content-Length", "0")
                self.end_headers()

            def log_message(self, *details):
                pass

        with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
            threading.Thread(target=server.serve_forever, args=(0.02,)).start()
            try:
                yield f"http://127.0.0.1:{server.server_port}"
            finally:
                self.may_answer.set()
                server.shutdown()
