"""Looks a device's peak up by its whole name. No substring is tried: "H20" is inside "H200", and "L4" inside "L40S"."""

import re

from stepmeter.devices.ratings import DEVICES, Device
from stepmeter.records import PRECISIONS, Hardware

REMEDY = "set DEVICE_TFLOPS to its dense peak (`stepmeter peak --measure` measures one)"


def _key(name: str) -> str:
    return " ".join(name.casefold().split())


_BY_NAME = {_key(name): device for device in DEVICES for name in (device.id, *device.names)}


def find_device(name: str) -> Device | None:
    """The row with that driver name or short id. Case and spacing do not matter."""
    return _BY_NAME.get(_key(name))


def rated_tflops(device: Device, precision: str) -> float | None:
    return device.tflops[PRECISIONS.index(precision)]


def why_unrated(name: str, compute_units: int = 0) -> str:
    """Why the table has no row for this device, and what to set; empty if it has one."""
    device = find_device(name)
    if re.search(r"\bMIG\b", name, re.IGNORECASE):
        return f"{name!r} is a MIG slice, which has no rated peak: {REMEDY}"
    if device is None:
        return f"no peak is known for the device {name!r}: {REMEDY}"
    if 0 < compute_units < device.compute_units:
        return f"this {name!r} has {compute_units} of the {device.compute_units} compute units of a whole one: {REMEDY}"
    return ""


def find_peak(name: str, precision: str = "bf16", compute_units: int = 0) -> Hardware:
    """The device's rated peak. Where there is none, `problem` says why."""
    if precision not in PRECISIONS:
        raise ValueError(f"precision must be one of {', '.join(PRECISIONS)}, not {precision!r}")
    hardware = Hardware(device_model=name, precision=precision)
    device, problem = find_device(name), why_unrated(name, compute_units)
    if problem or device is None:
        return hardware._replace(problem=problem)
    tflops = rated_tflops(device, precision)
    if tflops is None:
        known = ", ".join(each for each in PRECISIONS if rated_tflops(device, each))
        return hardware._replace(problem=f"no {precision} peak is known for {name!r}, only {known}: {REMEDY}")
    return hardware._replace(peak_flops=float(round(tflops * 1e12)), peak_source="table")
