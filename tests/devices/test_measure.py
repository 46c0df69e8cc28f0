import itertools
import time

import pytest
import torch

from stepmeter.devices import measure
from stepmeter.errors import StepmeterError


def test_the_rate_is_the_work_over_the_time(monkeypatch):
    """A clock that moves only with the products, at 50 GFLOP/s."""
    work, ticks, real_product = [0], itertools.count(), torch.mm

    def product(left, right):
        work[0] += 2 * left.shape[0] * left.shape[1] * right.shape[1]
        return real_product(left[:1], right[:, :1])

    monkeypatch.setattr(torch, "mm", product)
    monkeypatch.setattr(time, "perf_counter", lambda: work[0] / 50e9 + next(ticks) * 1e-12)
    assert measure.measure_peak("cpu", "fp32", seconds=1) == pytest.approx(50e9)


@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_a_real_cpu(framework, monkeypatch):
    monkeypatch.setattr(measure, "installed_frameworks", lambda: [framework])
    state = torch.get_rng_state()
    result = measure.measure("cpu", "fp32", seconds=0.05)
    assert (result.device_model, result.framework) == ("cpu", framework)
    assert 1e7 < result.flops_per_second < 5e13  # a timer that does not wait for the result reads more
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(("device", "precision"), [("cuda:99", "bf16"), ("abacus", "fp32"), ("cpu", "tf32")])
def test_what_cannot_be_measured(device, precision):
    with pytest.raises(StepmeterError, match=f"^cannot measure {precision} on {device}: .+$"):
        measure.measure_peak(device, precision)


def test_without_a_framework(monkeypatch):
    monkeypatch.setattr(measure, "installed_frameworks", list)
    with pytest.raises(StepmeterError, match="needs torch or JAX"):
        measure.measure_peak()
