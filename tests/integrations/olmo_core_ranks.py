"""Trainings with OLMo-core. As a script, those of test_olmo_core.py that need two ranks."""

import os
import time
from pathlib import Path

import numpy
import olmo_core.distributed.parallel
import torch
from olmo_core.data import NumpyDataLoaderConfig, NumpyFSLDatasetConfig, TokenizerConfig
from olmo_core.distributed.parallel import DataParallelType
from olmo_core.nn.transformer import TransformerConfig
from olmo_core.optim import AdamWConfig
from olmo_core.train import Duration, TrainerConfig, prepare_training_environment
from olmo_core.train.callbacks import Callback, CheckpointerCallback, GarbageCollectorCallback, SpeedMonitorCallback
from olmo_core.train.train_module import (
    TransformerDataParallelConfig,
    TransformerTensorParallelConfig,
    TransformerTrainModuleConfig,
)

from stepmeter.integrations.olmo_core import StepmeterCallback
from tests.integrations.workload import collectives, report, slow_down

LENGTH, BATCH_TOKENS, PEAK_TFLOPS, SLOW_STEPS = 32, 8 * 32, 0.5, 12
TOKENIZER = TokenizerConfig(vocab_size=128, eos_token_id=0, pad_token_id=1)


def write_corpus(directory):
    """Documents of 8 tokens, the last of which ends it."""
    numpy.array([5, 6, 7, 8, 9, 10, 11, 0] * 4096, "uint8").tofile(Path(directory) / "corpus.npy")


def trainer(directory, callbacks, steps=4, dataset=NumpyFSLDatasetConfig, data=None, parallel=None, **settings):
    directory, cpu = Path(directory), torch.device("cpu")
    model = TransformerConfig.llama_like(d_model=32, vocab_size=128, n_layers=2, n_heads=2, hidden_size_multiple_of=8)
    module = TransformerTrainModuleConfig(
        rank_microbatch_size=4 * LENGTH, max_sequence_length=LENGTH, optim=AdamWConfig(), **parallel or {}
    ).build(model.build(init_device="meta"), device=cpu)
    corpus = dataset(
        paths=[str(directory / "corpus.npy")],
        sequence_length=LENGTH,
        tokenizer=TOKENIZER,
        work_dir=str(directory / "work"),
        **data or {},
    )
    loader = NumpyDataLoaderConfig(global_batch_size=BATCH_TOKENS, seed=0, num_threads=0).build(
        corpus.build(), dp_process_group=module.dp_process_group
    )
    callbacks = {
        "speed_monitor": SpeedMonitorCallback(device_peak_flops_per_second=int(PEAK_TFLOPS * 1e12)),
        "garbage_collector": GarbageCollectorCallback(enabled=False),
        "checkpointer": CheckpointerCallback(save_async=False, pre_train_checkpoint=False),
        **callbacks,
    }
    config = TrainerConfig(
        save_folder=str(directory / "saves"),
        max_duration=Duration.steps(steps),
        device="cpu",
        callbacks=callbacks,
        **{"no_checkpoints": True, "async_bookkeeping": False} | settings,
    )
    return config.build(module, loader)


class Before(Callback):
    priority = StepmeterCallback.priority + 1

    def post_train_batch(self):
        self.at = time.monotonic()


class After(Callback):
    priority = SpeedMonitorCallback.priority - 1
    gaps = ()

    def post_step(self):
        self.gaps = (*self.gaps, time.monotonic() - self.trainer.callbacks["before"].at)


def side_by_side(directory, run, **settings):
    """Our averages and OLMo-core's from one training, and how far apart the two can have read the clock."""
    ours, after = StepmeterCallback(run=run, warmup_steps=1, peak_tflops=PEAK_TFLOPS), After()
    job = trainer(directory, {"stepmeter": ours, "before": Before(), "after": after}, steps=10, **settings)
    job.fit()
    snapshot, theirs = ours.meter.snapshot(), job.callbacks["speed_monitor"]
    return {
        "ours": [snapshot[name] for name in ("steps_per_second_avg", "tokens_per_second_avg", "mfu_avg")],
        "theirs": [theirs.bps_avg, theirs.tps_avg, theirs.mfu_avg / 100],
        "slack_seconds": max(after.gaps[0], after.gaps[-1]),
    }


def forget_mesh():
    """OLMo-core builds one mesh for each process."""
    olmo_core.distributed.parallel._WORLD_MESH = None


def main():
    rank = int(os.environ["RANK"])
    prepare_training_environment(seed=0, backend="gloo")
    if rank == 0:
        write_corpus(".")
    torch.distributed.barrier()
    sharded = {"dp_config": TransformerDataParallelConfig(name=DataParallelType.fsdp)}
    layouts = {"sharded": sharded, "tensor": {**sharded, "tp_config": TransformerTensorParallelConfig(degree=2)}}
    averages = {}
    for run, parallel in layouts.items():
        forget_mesh()
        averages[run] = side_by_side(".", run, parallel=parallel)

    def fit(callbacks, steps=4, slow=None):
        forget_mesh()
        job = trainer(
            ".", callbacks, steps, parallel={"dp_config": TransformerDataParallelConfig(DataParallelType.ddp)}
        )
        if slow:
            slow_down(job.train_module.model.embeddings, slow)
        before = collectives()
        job.fit()
        return job.train_module.model.embeddings.weight.sum().item(), collectives() - before

    bare, metered = fit({}), fit({"stepmeter": StepmeterCallback(run="replicas")})
    fit({"stepmeter": StepmeterCallback(run="slow")}, SLOW_STEPS + 2, "forward" if rank else None)
    report(averages=averages, bare=bare, metered=metered)


if __name__ == "__main__":
    main()
