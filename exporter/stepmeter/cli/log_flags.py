"""The flags that say how to rate a log, shared by `report` and `serve --follow`. It imports nothing heavy."""

import argparse
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from stepmeter.records import ATTENTION_CONVENTIONS, PRECISIONS

if TYPE_CHECKING:
    from stepmeter.logs.job import Given

_LARGEST_PEAK_TFLOPS = 1e6


def number(noun: str, least: float = 0, most: float = 1e30) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            value = float(text.replace(",", "") if re.fullmatch(r"\d{1,3}(,\d{3})+(\.\d*)?", text) else text)
        except ValueError:
            value = float("nan")
        if not least <= value <= most:
            raise argparse.ArgumentTypeError(f"{text!r} is not {noun}")
        return value

    return parse


def _whole(noun: str, least: float) -> Callable[[str], int]:
    def parse(text: str) -> int:
        value = number(noun, least, 1e18)(text)
        if not value.is_integer():
            raise argparse.ArgumentTypeError(f"{text!r} is not {noun}")
        return int(value)

    return parse


def _peak_tflops(text: str) -> float:
    value = number("a positive number of TFLOP/s", 1e-9)(text)
    if value > _LARGEST_PEAK_TFLOPS:
        raise argparse.ArgumentTypeError(f"it is in TFLOP/s, and {text} looks like FLOP/s; try {value / 1e12:g}")
    return value


_COUNT, _STEP = _whole("a positive whole number", 1), _whole("a step's number", -1e18)

# Each flag, the field of `Given` that it fills, and its options.
FLAGS: dict[str, tuple[str, dict[str, Any]]] = {
    "--batch_size": ("batch_size", {"type": _COUNT, "metavar": "N", "help": "the global batch, in samples"}),
    "--seq_len": ("seq_len", {"type": _COUNT, "metavar": "N", "help": "tokens in a sample"}),
    "--num_accelerators": ("devices", {"type": _COUNT, "metavar": "N", "help": "the job's devices"}),
    "--model_type": (
        "model",
        {"metavar": "NAME|CONFIG", "help": "a short name such as llama3.1-8b, or a config.json (also --model)"},
    ),
    "--model_flops": (
        "flops_per_sample",
        {
            "type": number("a positive number of FLOPs", 1e-9),
            "metavar": "FLOPS",
            "help": "forward plus backward, per sample; beats --model_type",
        },
    ),
    "--attention": (
        "attention",
        {"choices": ATTENTION_CONVENTIONS, "help": "how a config's or the log's model is priced (default: full)"},
    ),
    "--accelerator_type": (
        "device",
        {"metavar": "NAME", "help": "h100, h200, b200, a100, v5e, v5p, or any device that `stepmeter peak` knows"},
    ),
    "--max_flops": (
        "peak_tflops",
        {"type": _peak_tflops, "metavar": "TFLOPS", "help": "one device's peak in TFLOP/s; beats --accelerator_type"},
    ),
    "--precision": ("precision", {"choices": PRECISIONS, "help": "which peak to rate against (default: bf16)"}),
    "--start_step": ("first_step", {"type": _STEP, "metavar": "N", "help": "the first step to measure"}),
    "--end_step": ("last_step", {"type": _STEP, "metavar": "N", "help": "the last step to measure"}),
}


def add_flags(parser: argparse.ArgumentParser, title: str, description: str) -> None:
    group = parser.add_argument_group(title, description)
    for flag, (field, options) in FLAGS.items():
        group.add_argument(flag, dest=field, **options)
        if "_" in flag:
            add_alias(parser, flag, flag.replace("_", "-"))
    add_alias(parser, "--model_type", "--model")


def add_alias(parser: argparse.ArgumentParser, flag: str, alias: str) -> None:
    field, options = FLAGS[flag]
    parser.add_argument(alias, dest=field, **{**options, "help": argparse.SUPPRESS})


def typed_flags(args: argparse.Namespace) -> list[str]:
    return [flag for flag, (field, _) in FLAGS.items() if getattr(args, field) is not None]


def given(args: argparse.Namespace) -> "Given":
    from stepmeter.logs.job import Given

    return Given(**{field: getattr(args, field) for field, _ in FLAGS.values()})
