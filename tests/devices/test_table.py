import json

import pytest

from stepmeter.devices.ratings import DEVICES, SOURCES
from stepmeter.devices.table import find_device, find_peak
from tests.support.programs import shared_data


def test_every_reference_name_has_its_reference_figures():
    rows = json.loads(shared_data("devices.json").read_text())["devices"]
    assert len(rows) >= 50
    for row in rows:
        for name in (row["id"], *row["driver_names"]):
            for precision, tflops in row["dense_tflops"].items():
                peak = find_peak(name, precision)
                assert peak.peak_flops == (tflops and pytest.approx(tflops * 1e12, rel=1e-12)), (name, precision)
                assert ("DEVICE_TFLOPS" in peak.problem) == (tflops is None)


def test_every_row_has_a_source_and_names_of_its_own():
    for device in DEVICES:
        assert device.sources and all(key in SOURCES for key in device.sources.split())
        assert all(find_device(name) is device for name in (device.id, *device.names))


@pytest.mark.parametrize(
    ("name", "tflops"),
    [
        ("NVIDIA H20", 148),
        ("NVIDIA H200", 989.5),
        ("NVIDIA L4", 121),
        ("NVIDIA L40S", 362.05),
        ("NVIDIA B200", 2250),
        ("NVIDIA GB200", 2500),
        ("TPU v5", 459),
        ("TPU v5 lite", 197),
        (" nvidia  a100-sxm4-80gb\n", 312),
    ],
)
def test_a_name_inside_another(name, tflops):
    assert find_peak(name).peak_flops == pytest.approx(tflops * 1e12, rel=1e-12)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", "MIG slice"),
        ("NVIDIA H100 80GB HBM3 MIG 3g.40gb", "MIG slice"),
        ("NVIDIA GeForce RTX 4090 D", "no peak is known"),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", "no peak is known"),
        ("NVIDIA H100", "no peak is known"),
        ("GRID A100D-40C", "no peak is known"),
        ("Tesla T4", "no bf16 peak is known for 'Tesla T4', only fp32, fp16"),
    ],
)
def test_no_peak(name, cause):
    peak = find_peak(name)
    assert (peak.peak_flops, peak.peak_source) == (None, "")
    assert cause in peak.problem and "DEVICE_TFLOPS" in peak.problem
