"""Wraps a framework's methods for the length of a training, where it has no callback for what they do."""

import functools
from collections.abc import Callable
from typing import Any

Around = Callable[..., Any]
"""Is called in place of a method, with that method and then its arguments."""

_ABSENT = object()


class Wrappers:
    """Attributes set on live objects, never on their classes, that can all be taken back."""

    def __init__(self) -> None:
        self._placed: list[tuple[Any, str, Any, Any]] = []

    def place(self, owner: Any, name: str, around: Around) -> bool:
        """Return whether `owner` has such a method."""
        original = getattr(owner, name, None)
        if not callable(original):
            return False
        wrapper = functools.update_wrapper(functools.partial(around, original), original)
        self._placed.append((owner, name, wrapper, vars(owner).get(name, _ABSENT)))
        setattr(owner, name, wrapper)
        return True

    def remove(self) -> None:
        while self._placed:
            owner, name, wrapper, previous = self._placed.pop()
            if vars(owner).get(name) is not wrapper:
                continue  # someone has wrapped ours in turn: theirs must stay
            if previous is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, previous)
