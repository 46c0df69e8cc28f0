"""The main job: torchrun, two ranks, the sidecar and a real Prometheus."""

import subprocess
from pathlib import Path

from pytest import approx

from tests.support.processes import eventually, sidecar, torchrun
from tests.support.prometheus import prometheus, scraping

RUN = 'größe "7b" <b>\n'
MFU = """
sum by (run) (rate(stepmeter_steady_flops_total[5m]) and stepmeter_steady_peak_flops_total)
  / (sum by (run) (rate(stepmeter_steady_peak_flops_total[5m])) > 0)
"""


def test_promql_returns_the_exact_tokens_and_the_true_mfu(tmp_path, monkeypatch):
    monkeypatch.setenv("STEPMETER_RUN", RUN)
    monkeypatch.setenv("DEVICE_TFLOPS", "0.001")
    with sidecar() as exporter, prometheus(tmp_path / "prometheus", scraping(exporter.address)) as server:
        eventually(lambda: server.values("up") == [1])
        subprocess.run([*torchrun(2), Path(__file__).with_name("ddp_job.py"), tmp_path], check=True)
        eventually(lambda: server.values('sum(stepmeter_state{state="finished"})') == [2])

        assert server.query("sum by (run) (stepmeter_tokens_total)") == [({"run": RUN}, 42 * (4 + 5) * 32)]
        seconds = sum(float((tmp_path / f"seconds-{rank}").read_text()) for rank in (0, 1))
        true_mfu = 40 * (4 + 5) * 32 * 6 * 64 * 100 / (seconds * 1e9)
        whole_run = "sum(stepmeter_steady_flops_total) / sum(stepmeter_steady_peak_flops_total)"
        assert server.values(whole_run) == [approx(true_mfu, rel=0.02)]
        # A rate leaves out the steps before the first scrape, which a busy machine may run at another speed.
        assert server.values(MFU) == [approx(true_mfu, rel=0.1)]
        assert server.values("max_over_time(sum(stepmeter_devices)[5m:250ms])") == [2]
        assert server.values("sum(resets(stepmeter_tokens_total[5m]))") == [0]
