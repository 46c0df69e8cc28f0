"""Warns in a way that cannot raise in the training job."""

import contextlib
import logging

from stepmeter.text import printable


def say(message: str, *values: object) -> None:
    with contextlib.suppress(Exception):  # a user's handler may raise
        logging.getLogger("stepmeter").warning("stepmeter: %s", printable(message % values))
