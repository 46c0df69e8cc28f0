"""Closes open ranks when the process exits, and keeps a forked child from writing to its parent's."""

import atexit
import os
import sys
from time import monotonic
from typing import Protocol

CLOSE_SECONDS = 4.5  # under the promised 5 s, with time left to write the file


class Rank(Protocol):
    def close(self, failed: bool, deadline: float) -> None: ...

    def abandon(self) -> None: ...


_open: dict[Rank, object] = {}  # each with the last uncaught exception from before its time
_registered_in_pid = 0


def watch(rank: Rank) -> None:
    global _registered_in_pid
    _open[rank] = getattr(sys, "last_value", None)
    if _registered_in_pid != os.getpid():
        _registered_in_pid = os.getpid()
        atexit.register(_close_all)
        multiprocessing = sys.modules.get("multiprocessing")
        if multiprocessing and multiprocessing.parent_process():
            # A multiprocessing worker catches its target's exception, and may leave without running `atexit`.
            from multiprocessing.util import Finalize

            Finalize(None, _close_all, exitpriority=0)


def forget(rank: Rank) -> None:
    _open.pop(rank, None)


def is_failure(error: BaseException | None) -> bool:
    return error.code not in (None, 0) if isinstance(error, SystemExit) else error is not None


def _close_all() -> None:
    deadline = monotonic() + CLOSE_SECONDS
    for rank, earlier in list(_open.items()):
        uncaught = getattr(sys, "last_value", None) is not earlier and not hasattr(sys, "ps1")
        rank.close(uncaught or is_failure(sys.exc_info()[1]), deadline)


def _abandon_all() -> None:
    for rank in _open:
        rank.abandon()
    _open.clear()


os.register_at_fork(after_in_child=_abandon_all)
