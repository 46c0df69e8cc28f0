"""Puts spans in the order of their steps, each step once, in bounded memory."""

import itertools
import operator
from collections.abc import Iterator
from math import isnan
from typing import NamedTuple

from stepmeter.logs.timeline import first_line_steps
from stepmeter.logs.values import Detail, Span

HELD_SPANS = 20_000
"""A restart replaces at least this many of the lines before it. Of an older step, the first record stands."""

_step_of = operator.itemgetter(0)


class Stretch(NamedTuple):
    """Spans as columns, which the built-in functions go through at the speed of C."""

    step: tuple[int, ...]
    steps: tuple[int, ...]
    step_seconds: tuple[float, ...]
    wall_step_seconds: tuple[float, ...]
    age: tuple[int, ...]
    detail: tuple[Detail, ...]

    def between(self, start: int, stop: int) -> "Stretch":
        return Stretch._make(column[start:stop] for column in self)

    def where(self, kept: list[bool]) -> "Stretch":
        return Stretch._make(tuple(itertools.compress(column, kept)) for column in self)

    def starts(self) -> Iterator[int]:
        """The places of the lines that a process logged first."""
        return itertools.compress(itertools.count(), map(operator.not_, self.age))


class History:
    def __init__(self) -> None:
        self._held: dict[int, Span] = {}
        self._settled_step = -1

    def add(self, spans: list[Span]) -> None:
        """The last record of a step holds."""
        self._held.update(zip(map(_step_of, spans), spans, strict=True))

    def settle(self, *, everything: bool, restarted: bool, sampled: bool, recounted: bool) -> Stretch | None:
        """Give up the oldest spans once there are many."""
        if not everything and len(self._held) < 2 * HELD_SPANS:
            return None
        order = sorted(self._held)
        spans = list(map(self._held.pop, order if everything else order[:-HELD_SPANS]))
        if restarted:
            spans = [span for span in spans if span[0] > self._settled_step]
        if not spans:
            return None
        if not sampled:
            _mend_starts(spans, recounted)
        if restarted:
            _trim_overlaps(spans, self._settled_step)
        self._settled_step = spans[-1][0]
        return Stretch._make(zip(*spans, strict=True))


def _mend_starts(spans: list[Span], recounted: bool) -> None:
    for at in [at for at, span in enumerate(spans[:-1]) if span[4] == 0 and spans[at + 1][4] == 1]:
        first, second = spans[at : at + 2]
        if isnan(first[5].elapsed_seconds):
            spans[at] = first = (first[0], first_line_steps(first[0], second[0]), *first[2:])
        if recounted and first[1] == 1 and at + 2 < len(spans):
            # Some versions of Megatron count the first step again in the second line. The third line tells.
            own_seconds = (second[2] * (1 + second[1]) - first[2]) / second[1]
            third_seconds = spans[at + 2][2]
            if own_seconds > 0 and abs(own_seconds - third_seconds) < abs(second[2] - third_seconds) / 4:
                spans[at + 1] = (second[0], second[1], own_seconds, *second[3:])


def _trim_overlaps(spans: list[Span], before: int) -> None:
    """After a restart, lines may fall on other steps than those that they repeat."""
    for at, span in enumerate(spans):
        if span[1] > span[0] - before:
            spans[at] = (span[0], span[0] - before, *span[2:])
        before = span[0]
