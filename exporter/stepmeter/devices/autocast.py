"""Sees whether the job enters torch.autocast, which is over by the time that the job calls the meter.

A forward hook would be traced into compiled graphs, and copied or saved with the model. This wraps
`torch.autocast_increment_nesting` instead, a counter that every `autocast.__enter__` calls once the new state is in
force. torch.compile enters the real context too while it traces, so autocast inside a compiled function is seen. The
wrapper is there only until the first step.
"""

import sys
import weakref
from collections.abc import Callable
from typing import Any

_DEVICE_TYPES = ("cuda", "cpu", "xpu", "mps", "xla", "hpu", "mtia", "privateuseone")
_watches: "weakref.WeakSet[AutocastWatch]" = weakref.WeakSet()


def _active(torch: Any) -> dict[str, str]:
    """The type that autocast computes in just now, by device type."""
    active = {}
    for kind in _DEVICE_TYPES:
        try:
            if torch.is_autocast_enabled(kind):
                active[torch.device(kind).type] = str(torch.get_autocast_dtype(kind))
        except (RuntimeError, TypeError):  # this torch has no autocast for that type
            continue
    return active


class _Spy:
    def __init__(self, torch: Any) -> None:
        self.torch = torch
        self.original: Callable[[], int] = torch.autocast_increment_nesting

    def __call__(self) -> int:
        if self.torch.is_grad_enabled():  # an evaluation's precision says nothing about training's
            for watch in list(_watches):
                watch.seen = _active(self.torch) | watch.seen
        return self.original()


class AutocastWatch:
    def __init__(self) -> None:
        self.seen: dict[str, str] = {}
        self._torch = torch = sys.modules["torch"]
        dynamo = sys.modules.get("torch._dynamo.utils")
        self.missed_compilation = bool(dynamo and dynamo.counters.get("stats", {}).get("unique_graphs"))
        """Graphs were compiled before the watch began, and may enter autocast unseen."""
        _watches.add(self)
        if not isinstance(torch.autocast_increment_nesting, _Spy):
            vars(torch)["autocast_increment_nesting"] = _Spy(torch)

    def dtype(self, device_type: str) -> str:
        """The autocast type seen on that kind of device (on any, if the kind is empty), or empty."""
        seen = _active(self._torch) | self.seen
        return seen.get(device_type, "") if device_type else next(iter(seen.values()), "")

    def close(self) -> None:
        _watches.discard(self)
        spy = self._torch.autocast_increment_nesting
        if not _watches and isinstance(spy, _Spy):
            vars(self._torch)["autocast_increment_nesting"] = spy.original
