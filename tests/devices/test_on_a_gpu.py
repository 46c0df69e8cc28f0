"""What the simulated devices cannot show. These tests need a CUDA device."""

import contextlib
import subprocess

import pytest
import torch

from stepmeter.devices.measure import measure
from stepmeter.devices.probe import HardwareProbe
from stepmeter.devices.table import find_peak
from stepmeter.flops.pricing import price_model
from tests.flops.hand_written import GPT
from tests.flops.model_t import COST, LENGTH

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]


def test_the_device_is_named_as_the_driver_names_it():
    model = torch.nn.Linear(8, 8, device="cuda")
    with contextlib.closing(HardwareProbe(model)) as probe:
        with torch.autocast("cuda", torch.float16):
            model(torch.ones(8, device="cuda"))
        hardware = probe.read()
    assert (hardware.precision, hardware.precision_source) == ("fp16", "autocast")
    listing = subprocess.check_output(["nvidia-smi", "--query-gpu=name,uuid", "--format=csv,noheader"], text=True)
    assert f"{hardware.device_model}, {hardware.device_uuid}" in listing.splitlines()


def test_a_measured_peak_is_near_the_rating():
    result = measure("cuda", "fp16", seconds=1)
    rated = find_peak(result.device_model, "fp16").peak_flops
    if rated is None:
        pytest.skip(f"{result.device_model} is not in the table")
    assert 0.3 < result.flops_per_second / rated < 1.2


def test_counting_uses_no_device_memory():
    model, batch = GPT().cuda(), torch.zeros(2, LENGTH, dtype=torch.long, device="cuda")
    before = torch.cuda.memory_allocated()
    assert price_model(model, example_batch=batch).per_token(LENGTH) == COST
    assert torch.cuda.memory_allocated() == before
