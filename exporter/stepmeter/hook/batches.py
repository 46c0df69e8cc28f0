"""Passes a loader's batches through, and times the wait for each."""

from collections.abc import Callable, Iterable, Iterator
from typing import Generic, TypeVar

Item = TypeVar("Item")


class TimedBatches(Generic[Item]):
    """Has the loader's length, and can be iterated as often as the loader can."""

    def __init__(self, loader: Iterable[Item], switch: Callable[[str | None], str | None]) -> None:
        self._loader = loader
        self._switch = switch
        self._begun: Iterator[Item] | None = None  # by `next`

    def __iter__(self) -> Iterator[Item]:
        return self._begun or self._timed()

    def __next__(self) -> Item:
        self._begun = iter(self)
        return next(self._begun)

    def __len__(self) -> int:
        return len(self._loader)  # type: ignore[arg-type]  # the loader's own TypeError, where it has none

    def __bool__(self) -> bool:
        return bool(self._loader)

    def _timed(self) -> Iterator[Item]:
        batches: Iterator[Item] | None = None
        while True:
            part = self._switch("data")
            try:
                if batches is None:
                    batches = iter(self._loader)  # this starts a DataLoader's workers
                held = [next(batches)]
            except StopIteration:
                return
            finally:
                self._switch(part)
            yield held.pop()  # keep no reference, so that the caller can free the batch
