"""Finds the outside programs and data that tests need."""

import os
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
SHARED_DATA = ROOT.parent / "shared" / "data"


def missing(reason):
    """Skip the test, or fail it under CI, where everything must have been installed."""
    if os.environ.get("CI") == "true":
        pytest.fail(reason)
    pytest.skip(reason)


def program(name):
    """The path of a program that scripts/install-programs provides."""
    path = shutil.which(name, path=f"{ROOT / '.tools' / 'bin'}{os.pathsep}{os.environ['PATH']}")
    if path is None:
        missing(f"{name} is not installed: run scripts/install-programs, or put it on PATH")
    return path


def shared_data(relative):
    """A file of the reference data that lies beside the checkout and is no part of it."""
    path = SHARED_DATA / relative
    if not path.exists():
        pytest.skip(f"the reference file ../shared/data/{relative} is absent")
    return path
