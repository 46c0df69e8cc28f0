"""Against the OpenTelemetry Collector's own OTLP receiver, which otel-tui embeds. Its screen is read through tmux."""

import contextlib
import os
import signal
import socket
import subprocess
import tempfile

import pytest

from stepmeter import Meter
from tests.sidecar.otlp.receivers import variables
from tests.support.processes import eventually, free_port
from tests.support.programs import program


class Collector:
    def __init__(self, home):
        self._tmux = [program("tmux"), "-S", f"{home}/tmux", "-f", os.devnull]
        self.ports = {"http/protobuf": free_port(), "grpc": free_port()}
        flags = ["--host=127.0.0.1", f"--http={self.ports['http/protobuf']}", f"--grpc={self.ports['grpc']}"]
        command = [program("otel-tui"), *flags, "--disable-internal-metrics"]
        self.pid = int(self.tmux("new-session", "-d", "-x", "200", "-y", "90", "-P", "-F", "#{pane_pid}", *command))

    def tmux(self, *words):
        return subprocess.check_output([*self._tmux, *words], encoding="utf-8")

    def press(self, *keys, until):
        self.tmux("send-keys", *keys)
        eventually(lambda: until in " ".join(self.tmux("capture-pane", "-p").split()))


@pytest.fixture
def collector():
    with tempfile.TemporaryDirectory() as home:  # a socket's path must be short
        started = Collector(home)
        try:
            for port in started.ports.values():
                eventually(lambda port=port: not socket.create_connection(("127.0.0.1", port)).close())
            started.press(until="Tab to switch")
            yield started
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.kill(started.pid, signal.SIGKILL)  # it outlives its terminal; tmux ends with it


def test_the_collector_takes_our_pushes(collector, protocol, pushing, caplog):
    with Meter() as meter:
        for _ in range(3):
            meter.step(tokens=1234)
    with pushing(variables(protocol, collector.ports[protocol]), COMPRESSION="gzip"):
        pass
    assert "cannot push" not in caplog.text
    collector.press("Tab", until="stepmeter stepmeter_steps_total Sum")
    collector.press("/", "stepmeter_tokens_total", "Enter", until="pmeter_tokens_total")
    collector.press("Down", until="double: 3702.000000")
