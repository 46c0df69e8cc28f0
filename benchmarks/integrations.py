"""The CPU time that each integration adds to a step, against the framework's own monitor.

    python -m benchmarks.integrations [--rounds N] [FRAMEWORK ...]
    torchrun --nproc-per-node=2 -m benchmarks.integrations transformers lightning

Each round trains a tiny model three times in the real trainer, in a rotating order: bare, with the framework's monitor
and with ours. A variant's time is the lower quartile over the rounds of its mean step, since other load only ever adds
to it. The model is tiny so that its own noise does not drown the difference.
"""

import argparse
import contextlib
import functools
import gc
import io
import logging
import os
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

VARIANTS = ("bare", "theirs", "ours")
UNTIMED_STEPS, TIMED_STEPS = 10, 100
STEPS = UNTIMED_STEPS + TIMED_STEPS
METER: dict[str, Any] = {"flops_per_token": 1000, "peak_tflops": 1}
IDS = torch.ones(8, 128, dtype=torch.long)

Stamp = Callable[[], None]


class Tiny(torch.nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))

    def forward(self, input_ids: Any, attention_mask: Any = None) -> dict[str, Any]:
        return {"loss": self.weight.sum()}


def batch(_rows: object = None) -> dict[str, Any]:
    return {"input_ids": IDS, "attention_mask": IDS}


def train_transformers(variant: str, stamp: Stamp, directory: str) -> None:
    """The peer is the Trainer's count of tokens without padding, since ours reads the mask too."""
    from transformers import Trainer, TrainerCallback, TrainingArguments

    from stepmeter.integrations.transformers import StepmeterCallback

    class Stamps(TrainerCallback):  # type: ignore[misc]
        def on_step_end(self, *_: Any, **__: Any) -> None:
            stamp()

    arguments = TrainingArguments(
        directory,
        use_cpu=True,
        disable_tqdm=True,
        save_strategy="no",
        max_steps=STEPS,
        optim="sgd",
        per_device_train_batch_size=1,
        dataloader_pin_memory=False,
        remove_unused_columns=False,
        ddp_backend="gloo" if "RANK" in os.environ else None,
        include_num_input_tokens_seen="non_padding" if variant == "theirs" else "no",
    )
    callbacks = [StepmeterCallback(**METER)] if variant == "ours" else []
    rows = list(range(2 * STEPS))
    Trainer(Tiny(), arguments, data_collator=batch, train_dataset=rows, callbacks=[*callbacks, Stamps()]).train()


def train_lightning(variant: str, stamp: Stamp, directory: str) -> None:
    import lightning
    from lightning.pytorch.callbacks import ThroughputMonitor

    from stepmeter.integrations.lightning import StepmeterCallback

    class Task(lightning.LightningModule):  # type: ignore[misc]
        flops_per_batch = 1000 * IDS.numel()

        def __init__(self) -> None:
            super().__init__()
            self.model = Tiny()

        def training_step(self, inputs: dict[str, Any]) -> Any:
            return self.model(**inputs)

        def on_train_batch_end(self, *_: Any) -> None:
            stamp()

        def configure_optimizers(self) -> Any:
            return torch.optim.SGD(self.parameters())

    monitors: dict[str, Callable[[], Any]] = {
        "theirs": lambda: ThroughputMonitor(
            lambda inputs: len(inputs["input_ids"]), lambda inputs: int(inputs["attention_mask"].sum())
        ),
        "ours": lambda: StepmeterCallback(**METER),
    }
    lightning.Trainer(
        accelerator="cpu",
        devices=int(os.environ.get("WORLD_SIZE", 1)),
        max_steps=STEPS,
        callbacks=[monitors[variant]()] if variant in monitors else [],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        default_root_dir=directory,
    ).fit(Task(), torch.utils.data.DataLoader(range(2 * STEPS), collate_fn=batch))


def train_olmo_core(variant: str, stamp: Stamp, directory: str) -> None:
    from olmo_core.data import DataCollator, TextDataLoaderBase
    from olmo_core.train import Duration, TrainerConfig
    from olmo_core.train.callbacks import Callback, SpeedMonitorCallback
    from olmo_core.train.train_module import BasicTrainModule

    from stepmeter.integrations.olmo_core import StepmeterCallback

    class Module(BasicTrainModule):  # type: ignore[misc]
        def train_batch(self, inputs: dict[str, Any], dry_run: bool = False) -> None:
            self.model(**inputs)["loss"].backward()

        def global_num_flops_in_batch(self, inputs: dict[str, Any]) -> None:
            return None

    class Loader(TextDataLoaderBase):  # type: ignore[misc]
        total_batches = STEPS
        state_dict = load_state_dict = reshuffle = staticmethod(lambda *_, **__: {})
        get_mock_batch = staticmethod(batch)

        def _iter_batches(self) -> Iterator[dict[str, Any]]:
            return map(batch, range(STEPS))

    class Stamps(Callback):  # type: ignore[misc]
        def post_step(self) -> None:
            stamp()

    model = Tiny()
    monitor = SpeedMonitorCallback(num_flops_per_token=1000, device_peak_flops_per_second=10**12)
    callbacks = {"monitor": monitor, "stamps": Stamps()}
    if variant == "ours":
        callbacks["stepmeter"] = StepmeterCallback(**METER)
    config = TrainerConfig(
        directory,
        max_duration=Duration.steps(STEPS),
        device="cpu",
        no_checkpoints=True,
        async_bookkeeping=False,
        callbacks=callbacks,
    )
    loader = Loader(collator=DataCollator(0), work_dir=directory, global_batch_size=IDS.numel())
    trainer = config.build(Module(model, torch.optim.SGD(model.parameters()), IDS.numel()), loader)
    trainer.callbacks.pop("garbage_collector", None)
    if variant != "theirs":
        del trainer.callbacks["monitor"]  # the Trainer adds one wherever it finds none
    trainer.fit()


FRAMEWORKS = {"transformers": train_transformers, "lightning": train_lightning, "olmo_core": train_olmo_core}


def step_microseconds(train: Callable[[str, Stamp, str], None], variant: str) -> float:
    stamps: list[float] = []
    with tempfile.TemporaryDirectory() as directory, contextlib.redirect_stdout(io.StringIO()):
        os.environ["STEPMETER_DIR"] = f"{directory}/ranks"
        train(variant, lambda: stamps.append(time.process_time()), directory)
    return (stamps[STEPS - 1] - stamps[UNTIMED_STEPS - 1]) / TIMED_STEPS * 1e6


def compare(name: str, rounds: int) -> bool:
    measure = functools.partial(step_microseconds, FRAMEWORKS[name])
    for variant in VARIANTS:
        measure(variant)
    gc.freeze()  # or a full collection of the frameworks' objects lands on one variant
    results = [{variant: measure(variant) for variant in (VARIANTS * 2)[turn % 3 :][:3]} for turn in range(rounds)]
    bare, theirs, ours = (statistics.quantiles([result[each] for result in results])[0] for each in VARIANTS)
    theirs, ours = theirs - bare, ours - bare
    if os.environ.get("RANK", "0") != "0":
        return True  # the first rank judges, since Lightning's monitor runs there alone
    figures = f"bare step {bare:6.0f} µs, theirs {theirs:+5.0f} µs, ours {ours:+5.0f} µs"
    ratio = ours / theirs if theirs > 0 else float("inf")
    print(f"{name:12} {figures}: ratio {ratio:.2f}, target 1 or less, {'met' if ratio <= 1 else 'MISSED'}")
    return ratio <= 1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "frameworks", nargs="*", metavar="FRAMEWORK", help=f"of {', '.join(FRAMEWORKS)}; all by default"
    )
    parser.add_argument("--rounds", type=int, default=120)
    options = parser.parse_args()
    if unknown := set(options.frameworks) - set(FRAMEWORKS):
        parser.error(f"no such framework: {', '.join(sorted(unknown))}")
    if options.rounds < 2:
        parser.error("--rounds must be 2 or more")
    names = options.frameworks or list(FRAMEWORKS)
    if "RANK" in os.environ and "olmo_core" in names:
        parser.error("olmo_core is measured on one rank only: name the other frameworks")
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    met = [compare(name, options.rounds) for name in names]
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
