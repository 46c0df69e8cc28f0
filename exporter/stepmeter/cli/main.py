"""Picks the command, imports only that one, and turns a user's mistake into one line.

A command is a module of this package with `EXAMPLE`, `configure(parser)` and `run(args) -> int`.
"""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from stepmeter.errors import StepmeterError
from stepmeter.text import printable
from stepmeter.version import __version__

COMMANDS = {
    "demo": "train a small real model on two ranks and show it live",
    "run": "meter a training command with no change to its code",
    "serve": "serve this node's ranks to Prometheus and OTLP",
    "status": "show a table of runs and ranks",
    "metrics": "print one scrape",
    "report": "work out step time, TFLOP/s and MFU from a training log",
    "flops": "show what a model costs, term by term",
    "peak": "show a device's peak and its source",
    "doctor": "show what is detected here, what is missing, and how to mend it",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {printable(message)} (see {self.prog} --help)\n")


def _overview() -> argparse.ArgumentParser:
    listing = "\n".join(f"  {name:9}{summary}" for name, summary in COMMANDS.items())
    parser = _Parser(
        prog="stepmeter",
        usage="stepmeter COMMAND [options]",
        description=f"Steps, tokens/s and MFU of training jobs.\n\ncommands:\n{listing}",
        epilog="example:\n  stepmeter run -- torchrun --nproc-per-node 8 train.py",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"stepmeter {__version__}")
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help=argparse.SUPPRESS)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else list(argv)
    name = _overview().parse_args(words[:1]).command
    command = importlib.import_module(f"stepmeter.cli.{name}")
    parser = _Parser(
        prog=f"stepmeter {name}",
        description=command.__doc__,
        epilog="example:\n" + "\n".join(f"  {line}" for line in command.EXAMPLE.splitlines()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    command.configure(parser)
    args = parser.parse_args(words[1:])
    try:
        status: int = command.run(args)
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit complains too
        return 141
    except (StepmeterError, OSError) as error:
        print(f"{parser.prog}: {printable(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return status
