"""OTLP receivers on loopback that decode the real protobuf, and the standard translation to Prometheus."""

import concurrent.futures
import contextlib
import gzip
import http.server
import ssl
import threading
from typing import NamedTuple

import grpc
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2 as service
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2_grpc as grpc_service
from opentelemetry.proto.metrics.v1.metrics_pb2 import AGGREGATION_TEMPORALITY_CUMULATIVE

from tests.support.processes import eventually

ENDED = "ended"


def prometheus_name(metric):
    """The name that Prometheus's OTLP receiver and the Collector's exporters give by default."""
    words = metric.name.replace(".", "_").split("_")
    unit, _, per = metric.unit.partition("/")
    suffixes = [{"s": "seconds", "By": "bytes", "1": ""}.get(unit, unit), per and f"per_{per.replace('s', 'second')}"]
    words += [suffix for suffix in suffixes if suffix and suffix not in words and not {"{", "}"} & set(suffix)]
    last = "total" if metric.sum.is_monotonic else "ratio" if metric.unit == "1" else None
    return "_".join([word for word in words if word != last] + [last] * bool(last))


def attributes(message):
    return {pair.key: pair.value.string_value for pair in message.attributes}


class Push(NamedTuple):
    request: service.ExportMetricsServiceRequest
    headers: dict
    path: str = ""

    def points(self):
        for metric in self.request.resource_metrics[0].scope_metrics[0].metrics:
            assert metric.HasField("gauge") or metric.sum.aggregation_temporality == AGGREGATION_TEMPORALITY_CUMULATIVE
            for point in [*metric.gauge.data_points, *metric.sum.data_points]:
                yield prometheus_name(metric), point

    def series(self):
        """{(name, labels): value}, where the value of a point that is flagged as having none is ENDED."""
        found = {}
        for name, point in self.points():
            assert point.WhichOneof("value") == (None if point.flags else "as_double")
            key = name, frozenset(attributes(point).items())
            assert key not in found
            found[key] = ENDED if point.flags == 1 else point.as_double
        return found

    def values(self, name, **labels):
        wanted = f"stepmeter_{name}", set(labels.items())
        return [value for key, value in self.series().items() if key[0] == wanted[0] and wanted[1] <= key[1]]

    def start(self, name):
        (point,) = (point for found, point in self.points() if found == f"stepmeter_{name}")
        return point.start_time_unix_nano / 1e9

    def resource(self):
        return attributes(self.request.resource_metrics[0].resource)


class Receiver:
    """It takes a push only while `status` is 200, and answers none while `answering` is clear."""

    def __init__(self):
        self.pushes, self.attempts, self.status = [], 0, 200
        self.answering = threading.Event()
        self.answering.set()

    def take(self, push):
        self.attempts += 1
        self.answering.wait()
        status = self.status
        if status == 200:
            self.pushes.append(push)
        return status

    def await_attempts(self, count):
        target = self.attempts + count
        eventually(lambda: self.attempts >= target)


@contextlib.contextmanager
def _http(receiver, port, tls):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            body = gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body
            headers = {name.lower(): value for name, value in self.headers.items()}
            status = receiver.take(Push(service.ExportMetricsServiceRequest.FromString(body), headers, self.path))
            with contextlib.suppress(OSError):  # the sender may have given up
                self.send_response(status)
                self.send_header("Location", "/elsewhere")
                self.end_headers()

        def log_message(self, *words):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", port), Handler) as server:
        if tls:
            context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=tls / "client.crt")
            context.load_cert_chain(tls / "server.crt", tls / "server.key")
            context.verify_mode = ssl.CERT_REQUIRED
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


@contextlib.contextmanager
def _grpc(receiver, port, tls):
    class Service(grpc_service.MetricsServiceServicer):
        def Export(self, request, context):
            status = receiver.take(Push(request, dict(context.invocation_metadata())))
            if status != 200:
                context.abort({503: grpc.StatusCode.UNAVAILABLE, 401: grpc.StatusCode.UNAUTHENTICATED}[status], "no")
            return service.ExportMetricsServiceResponse()

    server = grpc.server(concurrent.futures.ThreadPoolExecutor(4))
    grpc_service.add_MetricsServiceServicer_to_server(Service(), server)
    if tls:
        key, own, client = ((tls / name).read_bytes() for name in ("server.key", "server.crt", "client.crt"))
        port = server.add_secure_port(f"127.0.0.1:{port}", grpc.ssl_server_credentials([(key, own)], client, True))
    else:
        port = server.add_insecure_port(f"127.0.0.1:{port}")
    server.start()
    try:
        yield port
    finally:
        server.stop(0)


@contextlib.contextmanager
def receiving(protocol, *, port=0, tls=None):
    """A receiver, with the settings that lead to it as `.variables`. `tls` is a folder of certificates."""
    receiver = Receiver()
    with (_grpc if protocol == "grpc" else _http)(receiver, port, tls) as bound:
        receiver.variables = variables(protocol, bound, "https" if tls else "http")
        try:
            yield receiver
        finally:
            receiver.answering.set()


def variables(protocol, port, scheme="http"):
    return {"OTEL_EXPORTER_OTLP_PROTOCOL": protocol, "OTEL_EXPORTER_OTLP_ENDPOINT": f"{scheme}://127.0.0.1:{port}"}
