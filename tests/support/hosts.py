"""Several hosts on one machine, joined to each other and to nothing else.

A host is a thread with network, name and mount namespaces of its own, which its processes and sockets inherit. The
namespaces have no name and end with their last process, so even a killed test leaves nothing behind.
"""

import contextlib
import ctypes
import os
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.programs import missing, program

_NEW_NAMESPACES = 0x40000000 | 0x04000000 | 0x00020000  # CLONE_NEWNET, CLONE_NEWUTS, CLONE_NEWNS


def _unshare():
    if ctypes.CDLL(None, use_errno=True).unshare(_NEW_NAMESPACES):
        missing(f"no namespace can be made here: {os.strerror(ctypes.get_errno())}")


class Host:
    def __init__(self, name, address, hosts_file, stack):
        self.name, self.address = name, address
        self._thread = stack.enter_context(ThreadPoolExecutor(1))
        self._stack = stack
        self.call(_unshare)
        self.call(socket.sethostname, name)
        self.run("mount", "--make-rprivate", "/")
        self.run("mount", "--bind", hosts_file, "/etc/hosts")
        self.run("ip", "link", "set", "lo", "up")

    def call(self, function, *arguments, **keywords):
        """Call the function on this host."""
        return self._thread.submit(function, *arguments, **keywords).result()

    def run(self, name, *words, **options):
        """Run a program to its end, and return what it printed."""
        command = [program(name), *map(str, words)]
        return self.call(subprocess.check_output, command, text=True, timeout=60, **options)

    def enter(self, context):
        """Enter a context, such as a running server, on this host. It ends before the hosts do."""
        return self.call(self._stack.enter_context, context)

    def cut_off(self):
        self.run("ip", "link", "set", "cable", "down")

    def reconnect(self):
        self.run("ip", "link", "set", "cable", "up")


@contextlib.contextmanager
def network(directory, *names):
    """Hosts of those names, which know each other by name. The first one holds the switch."""
    if sys.platform != "linux" or os.geteuid() != 0:
        pytest.skip("network namespaces need root on Linux")
    addresses = {name: f"192.0.2.{number}" for number, name in enumerate(names, 1)}
    hosts_file = directory / "hosts"
    hosts_file.write_text("127.0.0.1 localhost\n" + "".join(f"{a} {name}\n" for name, a in addresses.items()))
    with contextlib.ExitStack() as stack:
        first, *others = hosts = [Host(name, address, hosts_file, stack) for name, address in addresses.items()]
        first.run("ip", "link", "add", "cable", "type", "bridge")
        for host in others:
            peer = ["peer", "name", "cable", "netns", host.call(threading.get_native_id)]
            first.run("ip", "link", "add", "name", host.name, "type", "veth", *peer)
            first.run("ip", "link", "set", host.name, "master", "cable", "up")
        for host in hosts:
            host.run("ip", "address", "add", f"{host.address}/24", "dev", "cable")
            host.reconnect()
        yield hosts
