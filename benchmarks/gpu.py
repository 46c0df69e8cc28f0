"""What the hook costs on a CUDA device, beside a timer that synchronises. `python -m benchmarks.gpu`"""

import statistics
import sys
import tempfile
import time
from collections.abc import Callable

import torch

import stepmeter
from benchmarks.comparison import Targets

STEPS = 100


def main() -> int:
    if not torch.cuda.is_available():
        print("skipped: there is no CUDA device")
        return 0
    layer = torch.nn.TransformerEncoderLayer(2048, 16, 8192, batch_first=True, device="cuda", dtype=torch.bfloat16)
    model = torch.nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6)
    batch = torch.randn(8, 1024, 2048, device="cuda", dtype=torch.bfloat16)
    padding = torch.tensor(0, device="cuda")

    def step_seconds(after_step: Callable[[], object]) -> float:
        torch.cuda.synchronize()
        began = time.perf_counter()
        for _ in range(STEPS):
            model(batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            after_step()
        torch.cuda.synchronize()
        return (time.perf_counter() - began) / STEPS

    with tempfile.TemporaryDirectory() as folder:
        with stepmeter.Meter(model=model, example_batch=batch, directory=folder) as meter:
            rivals: dict[str, Callable[[], object]] = {
                "bare": lambda: None,
                "stepmeter": lambda: meter.step(tokens=8192, seq_len=1024, padding=padding),
                "synchronising": torch.cuda.synchronize,
            }
            rounds = [{name: step_seconds(call) for name, call in rivals.items()} for _ in range(8)][1:]
        seconds = {name: statistics.median(times[name] for times in rounds) for name in rivals}
    for name, spent in seconds.items():
        print(f"{name:14}{spent * 1e3:8.3f} ms a step on {torch.cuda.get_device_name()}")
    targets = Targets()
    targets.check("step time with the hook, over that without", seconds["stepmeter"] / seconds["bare"], 1.005)
    return targets.missed


if __name__ == "__main__":
    sys.exit(main())
