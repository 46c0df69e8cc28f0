"""Steps, tokens/s and MFU of a training job, for Prometheus and OpenTelemetry."""

from stepmeter.errors import StepmeterError
from stepmeter.flops.jax_cost import jax_flops
from stepmeter.hook.meter import Meter
from stepmeter.version import __version__

__all__ = ["Meter", "StepmeterError", "__version__", "jax_flops"]
