"""Several users and one sidecar, set up as deploy/systemd says. systemd itself only checks the files."""

import configparser
import json
import os
import re
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.hosts import network
from tests.support.processes import Scrape, eventually, get, running
from tests.support.programs import ROOT, program

UNITS = ROOT / "deploy" / "systemd"
STEPMETER = str(Path(sys.executable).with_name("stepmeter"))
SIDECAR, ANN, BOB = 61000, 61001, 61002
FOLDER = Path("/run/stepmeter")
URL = "http://127.0.0.1:19464/metrics"
TRAIN = """
import sys, stepmeter
with stepmeter.Meter(run="train", flops_per_token=1, peak_tflops=1) as meter:
    for line in sys.stdin:
        meter.step(tokens=int(line))
        print(flush=True)
"""
# All that a careless or jealous neighbour can do to the folder. It prints which changes were refused.
MEDDLE = """
import fcntl, glob, json, os, shutil, sys
os.chdir(sys.argv[1])
(rank,) = glob.glob(f"{sys.argv[2]}-*.rank")
(lock,) = glob.glob(f"{sys.argv[2]}-*.lock")
shutil.copy(rank, "copy.rank")
os.symlink(rank, "link.rank"), os.symlink(lock, "copy.lock"), os.mkfifo("pipe.rank"), os.mkdir("folder.rank")
open("noise.rank", "wb").write(bytes(range(256)) * 100)
open("huge.rank", "wb").truncate(1 << 40)
for number in range(5000):
    open(f"zz{number}.rank", "wb").close()
refused = {}
for name in sorted(os.listdir()):
    if os.lstat(name).st_uid != os.getuid():
        for change in ("os.unlink(name)", "os.rename('noise.rank', name)", "open(name, 'r+b')", "os.chmod(name, 0)"):
            try:
                exec(change)
                refused[f"{change} on {name}"] = False
            except PermissionError:
                refused[f"{change} on {name}"] = True
print(json.dumps(refused), flush=True)
held = open(lock)
fcntl.lockf(held, fcntl.LOCK_SH)  # granted once the owner has died
print(flush=True)
sys.stdin.read()
"""


def unit(name, section):
    parser = configparser.ConfigParser(interpolation=None)
    parser.read(UNITS / name)
    return parser[section]


def as_user(uid, *command):
    """The user may read anything, since this Python can lie in root's home. So modes are checked apart."""
    reading = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
    setpriv = [program("setpriv"), f"--reuid={uid}", f"--regid={uid}", "--clear-groups", *reading]
    environment = {"STEPMETER_DIR": str(FOLDER), "PYTHONDONTWRITEBYTECODE": "1"}
    return running([*setpriv, *command], env=environment, umask=0o077, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


class Node:
    def __init__(self, host):
        self.host = host
        mount = unit("run-stepmeter.mount", "Mount")
        host.run("mount", "-t", "tmpfs", "tmpfs", "/run")  # this host's own
        host.call(os.mkdir, mount["Where"])
        options = mount["Options"].replace("uid=stepmeter", f"uid={SIDECAR}")
        host.run("mount", "-t", mount["Type"], "-o", options, mount["What"], mount["Where"])

    def serve(self, *flags):
        service = unit("stepmeter.service", "Service")
        arguments = service["ExecStart"].replace("$ARGS", service["Environment"].removeprefix("ARGS=")).split()[1:]
        process = self.host.enter(as_user(SIDECAR, STEPMETER, *arguments, *flags))
        eventually(self.scrape)
        return process

    def train(self, uid, tokens):
        return step(self.host.enter(as_user(uid, sys.executable, "-c", TRAIN)), tokens)

    def scrape(self):
        return Scrape(self.host.call(get, URL))

    def rank_files(self):
        """The owner and mode of each rank and lock file."""
        found = self.host.call(lambda: [p.lstat() for p in FOLDER.iterdir() if p.suffix in (".rank", ".lock")])
        return sorted((status.st_uid, stat.S_IMODE(status.st_mode)) for status in found)


def step(trainer, tokens):
    print(tokens, file=trainer.stdin, flush=True)
    assert trainer.stdout.readline()
    return trainer


@pytest.fixture
def node(tmp_path):
    with network(tmp_path, "node") as (host,):
        yield Node(host)


def test_the_units_pass_systemds_own_check(tmp_path):
    for path in UNITS.iterdir():
        (tmp_path / path.name).write_text(re.sub(r"(?<=ExecStart=)\S+", STEPMETER, path.read_text()))
    command = [program("systemd-analyze"), "verify", *(tmp_path / path.name for path in UNITS.iterdir())]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, [line for line in result.stderr.splitlines() if "stepmeter" in line]) == (0, [])


def test_users_with_one_run_name_stay_apart_and_their_ended_ranks_are_deleted(node):
    node.serve("--retention=0")
    ann, _ = node.train(ANN, 100), node.train(BOB, 7)
    served = node.scrape().select("tokens_total", run="train", rank=0)
    assert {sample.labels["user"]: sample.value for sample in served} == {str(ANN): 100, str(BOB): 7}
    assert node.rank_files() == [(ANN, 0o644)] * 2 + [(BOB, 0o644)] * 2

    ann.stdin.close()
    eventually(lambda: node.scrape().values("tokens_total") == [7] and node.rank_files() == [(BOB, 0o644)] * 2)


def test_one_user_cannot_alter_anothers_series_or_stop_the_sidecar(node):
    sidecar = node.serve("--log.level=error")
    ann = node.train(ANN, 100)
    bob = node.host.enter(as_user(BOB, sys.executable, "-c", MEDDLE, FOLDER, ANN))
    refused = json.loads(bob.stdout.readline())
    assert len(refused) >= 8
    assert [change for change in refused if not refused[change]] == []

    step(ann, 20)
    scrape = node.scrape()
    assert scrape.one("tokens_total", user=ANN) == 120
    assert scrape.one("world_size", user=ANN) == 1  # which only a live rank has
    assert scrape.states(user=BOB) == ["crashed"]  # the copy is Bob's, and Ann's lock does not vouch for it
    assert scrape.sum("skipped_files") == 5005

    ann.kill()
    assert bob.stdout.readline()
    assert node.scrape().states(user=ANN) == ["crashed"]  # Bob's lock does not keep her alive,
    node.train(ANN, 3)
    assert node.scrape().one("tokens_total", user=ANN) == 123  # nor keep her next start from carrying on
    assert sidecar.poll() is None


def test_a_full_folder_harms_no_job_and_no_series(node):
    node.host.run("mount", "-o", "remount,bind,ro", "/")  # on this host alone, as ProtectSystem=strict does
    node.serve()
    ann = node.train(ANN, 100)
    filler = node.host.enter(as_user(BOB, "dd", "if=/dev/zero", f"of={FOLDER}/filler", "bs=1M", "count=300"))
    assert filler.wait(60) == 1  # no space left

    step(ann, 20)
    late = node.train(BOB, 7)
    late.stdin.close()
    assert late.wait(60) == 0
    assert node.scrape().values("tokens_total") == [120]
