import os
import re
import signal
from subprocess import PIPE

import psutil
from pytest import approx

from tests.support.processes import STEPMETER, Scrape, get, running, scrape

# 6 × the matrix parameters (3 layers of 12 × 192², and a head of 192 × 256), and 12 × layers × width × length.
FLOPS_PER_TOKEN = 6 * (3 * 12 * 192**2 + 192 * 256) + 12 * 3 * 192 * 128


def test_it_learns_serves_its_figures_and_stops_cleanly_on_ctrl_c(folder):
    command = [*STEPMETER, "demo", "--web.listen-address=127.0.0.1:0"]
    with running(command, stdout=PIPE, stderr=PIPE, start_new_session=True) as demo:
        url = demo.stdout.readline().split()[1]
        line = next(line for line in demo.stdout if re.match(r"step \d\d", line))
        assert float(re.fullmatch(r"step \d+  loss (\S+)  \S+ tokens/s  MFU \S+%\n", line)[1]) < 4  # from ln 256
        live, ranks = Scrape(get(url)), psutil.Process(demo.pid).children()
        os.killpg(demo.pid, signal.SIGINT)
        output, errors = demo.communicate(timeout=120)
    assert (demo.returncode, "Traceback" in errors, "finished" in output) == (0, False, True)
    assert [rank.is_running() for rank in ranks] == [False, False]
    assert (live.states(), live.info(rank=0)["peak_source"]) == (["training"] * 2, "measured")
    assert live.sum("flops_total") / live.sum("tokens_total") == approx(FLOPS_PER_TOKEN)
    assert (scrape(folder).states(), len(set(scrape(folder).values("steps_total")))) == (["finished"] * 2, 1)
