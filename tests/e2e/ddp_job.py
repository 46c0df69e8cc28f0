"""Two DDP ranks with uneven batches. Each writes down, by its own clock, how long its steady steps took."""

import sys
import time
from pathlib import Path

import torch
import torch.distributed as distributed

import stepmeter

distributed.init_process_group("gloo")
rank = distributed.get_rank()
layers = torch.nn.Sequential(torch.nn.Embedding(100, 64), torch.nn.Linear(64, 100))
model = torch.nn.parallel.DistributedDataParallel(layers)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
loader = [torch.randint(100, (4 + rank, 32)) for _ in range(42)]

with stepmeter.Meter(flops_per_token=6 * 64 * 100) as meter:
    for step, batch in enumerate(meter.batches(loader), 1):
        torch.nn.functional.cross_entropy(model(batch).flatten(0, 1), batch.flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()
        time.sleep(0.05)
        meter.step(tokens=batch.numel(), seq_len=batch.shape[1])
        if step == 2:
            began = time.time()
    Path(sys.argv[1], f"seconds-{rank}").write_text(str(time.time() - began))
distributed.destroy_process_group()
