"""Finds this machine's first device for a command. Unlike a training job's probe, it may start a runtime."""

import importlib
import importlib.util
from typing import NamedTuple

FRAMEWORKS = ("torch", "jax")


class LocalDevice(NamedTuple):
    framework: str
    name: str
    """What that framework calls it, such as "cuda" or "tpu"."""


def installed_frameworks() -> list[str]:
    return [name for name in FRAMEWORKS if importlib.util.find_spec(name)]


def _torch_default() -> str:
    torch = importlib.import_module("torch")
    kinds = (kind for kind in ("cuda", "xpu", "hpu", "npu", "mps") if hasattr(torch, kind))
    return next((kind for kind in kinds if getattr(torch, kind).is_available()), "cpu")


def default_device() -> LocalDevice | None:
    """An accelerator before a CPU: a TPU host often has a CPU build of torch beside JAX. None without a framework."""
    found = []
    for framework in installed_frameworks():
        name = _torch_default() if framework == "torch" else importlib.import_module("jax").default_backend()
        if name != "cpu":
            return LocalDevice(framework, name)
        found.append(LocalDevice(framework, name))
    return found[0] if found else None


def default_weights() -> object:
    """Start the default device, and give a stand-in for a model on it, for HardwareProbe. None unless it is torch's."""
    device = default_device()
    if device is None or device.framework != "torch":
        return None
    return importlib.import_module("torch").nn.Linear(1, 1, device=device.name)
