"""The CPU time of a step, beside prometheus_client's and the OpenTelemetry SDK's. `python -m benchmarks.hook`"""

import logging
import random
import sys
import tempfile
from collections.abc import Callable

import prometheus_client
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

import stepmeter
from benchmarks.comparison import Targets, cpu_seconds

STEPS = 10_000
PEER = "prometheus_client: 3 inc, 1 observe"
PLAIN = "step(tokens, seq_len)"
VARIED = "the same, a new shape each step"
LLAMA = {"model_type": "llama"}
SAME_SHAPE = [(4096, 1024)] * STEPS


def prometheus_steps() -> Callable[[], None]:
    registry = prometheus_client.CollectorRegistry()
    steps, tokens, flops = (prometheus_client.Counter(n, n, ["run"], registry=registry).labels("a") for n in "stf")
    seconds = prometheus_client.Histogram("h", "h", ["run"], registry=registry).labels("a")

    def run() -> None:
        for count, _ in SAME_SHAPE:
            steps.inc()
            tokens.inc(count)
            flops.inc(1e14)
            seconds.observe(0.3)

    return run


def opentelemetry_steps() -> Callable[[], None]:
    meter = MeterProvider(metric_readers=[InMemoryMetricReader()]).get_meter("benchmark")
    steps, tokens, flops = (meter.create_counter(name) for name in "stf")
    seconds, labels = meter.create_histogram("h"), {"run": "a"}

    def run() -> None:
        for count, _ in SAME_SHAPE:
            steps.add(1, labels)
            tokens.add(count, labels)
            flops.add(1e14, labels)
            seconds.record(0.3, labels)

    return run


def plain_steps(meter: stepmeter.Meter, shapes: list[tuple[int, int]]) -> Callable[[], None]:
    def run() -> None:
        for tokens, seq_len in shapes:
            meter.step(tokens=tokens, seq_len=seq_len)

    return run


def loader_steps(meter: stepmeter.Meter) -> Callable[[], None]:
    def run() -> None:
        for tokens, seq_len in meter.batches(SAME_SHAPE):
            meter.step(tokens=tokens, seq_len=seq_len, padding=100)

    return run


def accumulated_steps(meter: stepmeter.Meter) -> Callable[[], None]:
    def run() -> None:
        for tokens, seq_len in SAME_SHAPE:
            meter.add(tokens=tokens, seq_len=seq_len)
            meter.step()

    return run


def main() -> int:
    lengths = random.Random(0).choices(range(64, 2048), k=STEPS)
    with tempfile.TemporaryDirectory(dir="/dev/shm" if sys.platform == "linux" else None) as folder:
        meters = [stepmeter.Meter(run=name, model=LLAMA, peak_tflops=1e6, directory=folder) for name in "abcd"]
        rivals = {
            PEER: prometheus_steps(),
            "OpenTelemetry SDK: 3 add, 1 record": opentelemetry_steps(),
            PLAIN: plain_steps(meters[0], SAME_SHAPE),
            VARIED: plain_steps(meters[1], [(4 * length, length) for length in lengths]),
            "batches() and step(…, padding)": loader_steps(meters[2]),
            "add(…) and step()": accumulated_steps(meters[3]),
        }
        seconds = cpu_seconds(rivals, rounds=15)
        assert all(meter.snapshot()["global_step"] == 16 * STEPS for meter in meters)
        for meter in meters:
            meter.close()
    for name, spent in seconds.items():
        print(f"{name:38}{spent / STEPS * 1e6:7.2f} µs{spent / seconds[PEER]:7.2f}")
    targets = Targets()
    for name in (PLAIN, VARIED):
        targets.check(name, seconds[name] / seconds[PEER], 0.5)
    return targets.missed


if __name__ == "__main__":
    logging.getLogger("stepmeter").setLevel(logging.ERROR)  # steps with no work in them have an absurd MFU
    sys.exit(main())
