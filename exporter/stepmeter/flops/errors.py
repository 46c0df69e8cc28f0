"""The one way in which pricing declines."""

from stepmeter.errors import StepmeterError


class UnknownModelError(StepmeterError):
    """There is no figure for this model that can be trusted. The message says why, and what to pass instead."""
