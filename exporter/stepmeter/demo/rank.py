"""One rank of the demo: `python -m stepmeter.demo.rank RENDEZVOUS_FILE STEPS`.

It trains for that many steps, or until its standard input closes. Rank 0 prints each step's loss.
"""

import itertools
import os
import select
import sys

import torch
import torch.distributed as distributed
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

import stepmeter
from stepmeter.demo.model import LENGTH, ROWS, ByteGpt, language_reference
from stepmeter.devices.measure import measure_peak


def train(rendezvous: str, steps: int | None) -> None:
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    torch.set_num_threads(1)  # a rank's device is one core
    distributed.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=world_size)
    peak = torch.tensor(measure_peak("cpu", "fp32", seconds=1.5))
    distributed.all_reduce(peak, distributed.ReduceOp.MAX)
    os.environ.update(DEVICE_TFLOPS=str(peak.item() / 1e12), STEPMETER_PEAK_SOURCE="measured")

    torch.manual_seed(0)
    model = DistributedDataParallel(ByteGpt())
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    with stepmeter.Meter(model=model, example_batch=torch.zeros(ROWS, LENGTH, dtype=torch.long)) as meter:
        for text, following in meter.batches(itertools.islice(language_reference(rank), steps)):
            with meter.part("forward"):
                loss = functional.cross_entropy(model(text).flatten(0, 1), following.flatten())
            with meter.part("backward"):
                loss.backward()
            with meter.part("optimizer"):
                optimizer.step()
                optimizer.zero_grad()
            with meter.part("wait"):
                stop = _any_rank_was_told_to_stop()
            meter.step(tokens=text.numel(), seq_len=LENGTH)
            if stop:
                break
            if rank == 0:
                print(f"{loss.item():.3f}", flush=True)
    distributed.destroy_process_group()


def _any_rank_was_told_to_stop() -> bool:
    told = torch.tensor(len(select.select([sys.stdin], [], [], 0)[0]))
    distributed.all_reduce(told)
    return bool(told)


if __name__ == "__main__":
    train(sys.argv[1], int(sys.argv[2]) or None)
