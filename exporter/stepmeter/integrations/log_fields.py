"""The three speed figures that go into a trainer's own log."""

from stepmeter.hook.meter import Meter


def log_fields(meter: Meter) -> dict[str, float]:
    """Tokens/s and TFLOP/s of one of this rank's devices, and MFU as a ratio. One that is not known is left out."""
    snapshot = meter.snapshot()
    devices = snapshot["devices"] or 1
    figures = {
        "tgs": (snapshot["tokens_per_second"], devices),
        "throughput(TFLOP/s/GPU)": (snapshot["flops_per_second"], devices * 1e12),
        "MFU": (snapshot["mfu"], 1),
    }
    return {name: value / divisor for name, (value, divisor) in figures.items() if value is not None}
