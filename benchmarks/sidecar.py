"""A scrape's cost beside prometheus_client's multiprocess mode, and the sidecar's memory.

`python -m benchmarks.sidecar`. Both are real servers, scraped over loopback, and both read a file for each rank.
"""

import contextlib
import http.client
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

import stepmeter
from benchmarks.comparison import Targets
from tests.support.processes import eventually, free_port, running, sidecar

# One process for each rank, as in a real job: forks of one interpreter, which end when their standard input does.
RANKS = """
import os, sys, stepmeter
for rank in range(int(sys.argv[1])):
    if os.fork() == 0:
        meter = stepmeter.Meter(run="llama-70b", rank=rank, model={"model_type": "llama"}, peak_tflops=989)
        for _ in range(300):
            with meter.part("forward"):
                meter.add(tokens=4096, seq_len=4096)
            meter.step(seconds=0.6)
        os.write(1, b".")
        os.read(0, 1)
        os._exit(0)
for _ in range(int(sys.argv[1])):
    os.wait()
"""
PEER = """
import os, sys
import prometheus_client as client
from prometheus_client import multiprocess
ranks, series, port = map(int, sys.argv[1:])
for rank in range(ranks):
    if os.fork() == 0:
        for index in range(series):
            labels = ("llama-70b", str(rank), "node")
            client.Counter(f"stepmeter_series_{index}", "help", ["run", "rank", "host"]).labels(*labels).inc(1234.5)
        os._exit(0)
    os.wait()
registry = client.CollectorRegistry()
multiprocess.MultiProcessCollector(registry)
client.start_http_server(port, "127.0.0.1", registry)
sys.stdin.read()
"""


def scrape(address: str) -> tuple[float, int]:
    """Its seconds, and how many series of ranks it has."""
    with contextlib.closing(http.client.HTTPConnection(address, timeout=60)) as connection:
        began = time.perf_counter()
        connection.request("GET", "/metrics")
        body = connection.getresponse().read()
        return time.perf_counter() - began, body.count(b'run="')


def megabytes(pid: int) -> float:
    return float(psutil.Process(pid).memory_info().rss) / 1e6


@contextlib.contextmanager
def new_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(dir="/dev/shm" if sys.platform == "linux" else None) as folder:
        yield Path(folder)


@contextlib.contextmanager
def served_ranks(count: int) -> Iterator[tuple[str, int]]:
    """The sidecar's address and pid."""
    with new_folder() as folder:
        environment = os.environ | {"STEPMETER_DIR": str(folder)}
        command = [sys.executable, "-c", RANKS, str(count)]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment) as ranks:
            assert ranks.stdout is not None and len(ranks.stdout.read(count)) == count
            with sidecar("--log.level=error", env=environment) as server:
                yield server.address, server.pid


def beside_the_peer(targets: Targets) -> tuple[float, float]:
    with served_ranks(72) as (ours, pid), new_folder() as folder:
        series, port = scrape(ours)[1], free_port()
        peer, environment = f"127.0.0.1:{port}", os.environ | {"PROMETHEUS_MULTIPROC_DIR": str(folder)}
        with running([sys.executable, "-c", PEER, 72, series // 72, port], stdin=subprocess.PIPE, env=environment):
            assert eventually(lambda: scrape(peer))[1] == series
            times = [(scrape(ours)[0], scrape(peer)[0]) for _ in range(60)]
        our_seconds, peer_seconds = (statistics.median(column) for column in zip(*times, strict=True))
        print(f"72 ranks, {series} series: {our_seconds * 1e3:.1f} ms; multiprocess mode {peer_seconds * 1e3:.1f} ms")
        targets.check("scrape time over the peer's", our_seconds / peer_seconds, 0.9)
        targets.check("memory at 72 ranks, MB", megabytes(pid), 45)
        return our_seconds, megabytes(pid)


def growth(targets: Targets, seconds_at_72: float, megabytes_at_72: float) -> None:
    for count in (360, 720):
        with served_ranks(count) as (address, pid):
            seconds = statistics.median(scrape(address)[0] for _ in range(20))
            memory = megabytes(pid)
        added = (memory - megabytes_at_72) * 1e3 / (count - 72)
        print(f"{count} ranks: {seconds * 1e3:.0f} ms, {memory:.1f} MB ({added:.0f} kB for each added rank)")
    targets.check("time for a rank at 720, over that at 72", seconds / 10 / seconds_at_72, 1.25)


def churn(targets: Targets) -> None:
    with new_folder() as folder, sidecar("--dir", folder, "--retention=0.2", "--log.level=error") as server:
        sizes = []
        for index in range(1200):
            with stepmeter.Meter(run=f"run-{index}", flops_per_token=1, peak_tflops=1, directory=folder) as meter:
                meter.step(tokens=1)
                scrape(server.address)
            sizes.append(megabytes(server.pid))
        eventually(lambda: not scrape(server.address)[1])
        print(f"after 200 runs {sizes[199]:.1f} MB; after 1,000 more {sizes[-1]:.1f} MB")
        targets.check("growth over those 1,000 runs, MB", sizes[-1] - sizes[199], 1)
        targets.check("rank files left", len(list(folder.glob("*.rank"))), 0)


def main() -> int:
    targets = Targets()
    growth(targets, *beside_the_peer(targets))
    churn(targets)
    return targets.missed


if __name__ == "__main__":
    sys.exit(main())
