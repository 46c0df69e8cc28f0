"""Keeps a rank's ledger: takes marks in the order of their completion, and turns them into counters."""

import copy
import operator
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from stepmeter.hook.counts import Work
from stepmeter.records import PAUSE_KINDS, STEP_PARTS
from stepmeter.store import layout
from stepmeter.store.layout import Contents
from stepmeter.store.ledger import WINDOW_SECONDS, Ledger, Steady
from stepmeter.store.writer import RankWriter

STALL_STEPS = 5
MIN_STALL_SECONDS = 60.0
FIRST_STEP_SECONDS = 1800.0  # the stall limit while no usual step is known
_USUAL_OF_STEPS = 9
_time_totals = operator.attrgetter(
    "steady_seconds", "steady_steps", "compute_seconds", *(f"{part}_seconds" for part in STEP_PARTS)
)


class Mark(NamedTuple):
    """A point in the training loop, and what time counts as from there on."""

    part: str | None = None
    pause: str | None = None
    work: Work | None = None  # the step that ends here
    reset: bool = False


@dataclass(slots=True)
class _OpenStep:
    seconds: float = 0.0  # less its pauses
    parts: dict[str, float] = field(default_factory=dict)
    begun: bool = False  # whether any part has
    host_seconds: float = 0.0  # the device was idle before the first part
    dispatch_seconds: float = 0.0  # the device was idle before it was handed the step


class Lane:
    """The steady counters while `Meter.step` advances them by itself.

    A plain step may do so if it took from `shortest` to `longest` seconds and `prices` has its length. In that range
    it cannot be a stall, and cannot move the stall limit much.
    """

    __slots__ = ("at", "flops", "longest", "prices", "samples", "seconds", "shared_by", "shortest", "steps", "tokens")

    def __init__(self, shared_by: int = 1) -> None:
        self.shared_by = float(shared_by)
        self.prices: dict[int | None, tuple[float, float]] = {}  # by seq_len: tokens per sample, FLOPs per token
        self.steps = self.seconds = self.samples = self.tokens = self.flops = self.at = self.shortest = 0.0
        self.longest = -1.0


def carry_on(ledger: Ledger, predecessor: Contents, wall_now: float) -> None:
    """Start from the counters of the last process that was this rank."""
    predecessor.ledger.accrue(predecessor.last_sign_at)
    ledger.take_counters(predecessor.ledger)
    ledger.restarts += 1
    ledger.down_seconds += max(0.0, wall_now - predecessor.last_sign_at - predecessor.wall_offset)


class Book:
    """Not thread-safe: its caller holds a lock, and calls `settle` before anything else."""

    def __init__(
        self, writer: RankWriter, ledger: Ledger, warmup_steps: int, shared_by: int, warn: Callable[[str], None]
    ) -> None:
        self.ledger = ledger
        self.lane = Lane(shared_by)
        self.at = ledger.open_at = ledger.state_at = ledger.started_at
        """When the newest mark completed."""
        self.usual_seconds: float | None = None
        self._writer = writer
        self._warn = warn
        self._warmup_steps = warmup_steps
        self._seen = 0  # the counts that this process's steps have had
        self._detailed = False  # whether anything inside a step has been timed
        self._was_steady = False
        self._durations: deque[float] = deque(maxlen=_USUAL_OF_STEPS)
        self._history: deque[tuple[float, ...]] = deque()
        self._mark = Mark()
        self._open = _OpenStep()
        self._begin_warmup()

    def settle(self) -> None:
        """Shut the lane, and enter the steps that took it."""
        lane, ledger = self.lane, self.ledger
        if lane.longest < 0:
            return
        lane.longest = -1.0
        if steps := lane.steps - ledger.steady_steps:
            self._note_duration((lane.seconds - ledger.steady_seconds) / steps, int(steps))
            ledger.catch_up(Steady(lane.steps, lane.seconds, lane.samples, lane.tokens, lane.flops))
            self.at = lane.at

    def open_lane(self, seq_len: int | None, work: Work) -> None:
        """Let steps like the one just entered skip the book."""
        if self._detailed or not self._was_steady or self.usual_seconds is None:
            return
        lane, usual = self.lane, self.usual_seconds
        if len(lane.prices) >= 4096:
            lane.prices.clear()
        lane.prices[seq_len] = (float(seq_len or "inf"), work.flops / work.tokens)
        lane.steps, lane.seconds, lane.samples, lane.tokens, lane.flops = self.ledger.steady
        lane.at = self.at
        quick = MIN_STALL_SECONDS / STALL_STEPS
        lane.shortest, lane.longest = (0.0, quick) if usual < quick else (usual / 1.25, usual * 1.25)

    def enter(self, mark: Mark, seconds: float, at: float, *, idle: bool = True, last: bool = True) -> None:
        """Book the seconds since the mark before.

        `idle`: the device had nothing queued at this mark. `last`: no later mark is waiting.
        """
        before, self._mark, self.at = self._mark, mark, at
        if before.pause:
            self.ledger.add_seconds(before.pause, seconds)
        else:
            self._open.seconds += seconds
            if before.part:
                self._open.parts[before.part] = self._open.parts.get(before.part, 0.0) + seconds
        if mark.part:
            if not self._open.begun and idle and mark.part in ("data", "forward"):
                self._open.host_seconds = self._open.seconds
            self._open.begun = self._detailed = True
        if self.ledger.pause:
            self.ledger.pause_at = at if last else max(at, self.ledger.pause_at)
        if mark.work:
            self._end_step(mark.work)
        if mark.reset:
            self._book_wall_time(self._open.seconds)
            self._begin_warmup()
            self._begin_step()
        if mark.work or mark.reset or mark.pause or before.pause:
            self.publish()
        if mark.work and self._was_steady:  # after the ledger, or a reader would take this step for a plain one
            self._writer.ring.write(self.ledger.steady)

    def note_dispatch(self) -> None:
        """The open step's work has only now reached the device."""
        self._open.dispatch_seconds, self._detailed = self._open.seconds, True

    def show_pause(self, kind: str | None, now: float, queued_steps: int) -> None:
        """Change the state as the host sees it. The seconds are booked as the device sees them, by `enter`."""
        ledger = self.ledger
        ledger.open_at = now - ledger.open_seconds(now)
        ledger.pause = PAUSE_KINDS.index(kind) + 1 if kind else 0
        ledger.state_at = now
        # Until it is booked, show too little of a pause rather than too much: a counter cannot go back.
        ledger.pause_at = now + 1.5 * queued_steps * (self.usual_seconds or FIRST_STEP_SECONDS)

    def end(self, now: float, failed: bool) -> None:
        self.ledger.accrue(now)
        self.ledger.ended, self.ledger.failed, self.ledger.state_at = 1, int(failed), now
        self.publish()

    def publish(self) -> None:
        self._writer.write_ledger(self.ledger)

    def read(self) -> tuple[Ledger, Steady]:
        """The ledger and the last minute's work, as a reader of the file would see them. It needs no `settle`."""
        ledger = copy.copy(self.ledger)
        return ledger, layout.read_window(ledger, bytes(self._writer.ring.buffer[layout.RING_OFFSET :]))

    def _begin_warmup(self) -> None:
        ledger = self.ledger
        self._warmup_left = self._warmup_steps
        ledger.warming_up = int(self._warmup_left > 0)
        ledger.stall_limit_seconds = FIRST_STEP_SECONDS
        if not ledger.pause:
            ledger.state_at = self.at
        self._durations.clear()
        self._restart_averages()

    def _restart_averages(self) -> None:
        self.ledger.restart_averages()
        self._history.clear()
        self.lane.prices.clear()

    def _begin_step(self) -> None:
        self.ledger.open_at = max(self.ledger.open_at, self.at)
        self._open = _OpenStep()

    def _end_step(self, work: Work) -> None:
        ledger, shared_by = self.ledger, self.lane.shared_by
        seconds = self._open.seconds if work.seconds is None else work.seconds
        done = Steady(work.steps, seconds, work.samples / shared_by, work.tokens / shared_by, work.flops / shared_by)
        ledger.add_work(done.steps, done.samples, done.tokens, done.flops)
        ledger.padding_tokens += work.padding / shared_by
        ledger.last_step_at = self.at
        if work.has & ~self._seen:  # earlier steps lack this count, so a rate across them would be too low
            self._seen |= work.has
            self._restart_averages()
        ledger.known = self._seen
        self._book_wall_time(seconds)

        self._was_steady = False
        if ledger.warming_up:
            self._warmup_left -= work.steps
            self._note_duration(seconds / work.steps)
            self._durations.clear()  # it stands in for the usual step only until a steady one ends
            if self._warmup_left <= 0:
                ledger.warming_up = 0
                ledger.state_at = ledger.state_at if ledger.pause else self.at
        else:
            self._note_duration(seconds / work.steps)
            if self._seen & ~(work.has & ~work.partial):
                self._warn("a step lacks a count that earlier steps had, so it enters no rate")
            elif not work.mistimed:
                self._book_steady(done)
        self._begin_step()

    def _book_wall_time(self, seconds: float) -> None:
        """Never less than a reader has shown while the step was open, whatever the caller measured."""
        ledger, limit = self.ledger, self.ledger.stall_limit_seconds
        if ledger.warming_up:
            ledger.warmup_seconds += max(seconds, self._open.seconds)
        elif self._open.seconds > limit:
            ledger.train_seconds += limit
            ledger.stalled_seconds += self._open.seconds - limit
            ledger.state_at = ledger.state_at if ledger.pause else self.at
        else:
            ledger.train_seconds += seconds

    def _book_steady(self, done: Steady) -> None:
        ledger = self.ledger
        if self._detailed and not self._history:
            self._history.append(_time_totals(ledger))
        ledger.move_steady(Steady._make(map(operator.add, ledger.steady, done)))
        for part, seconds in self._open.parts.items():
            ledger.add_seconds(part, min(seconds, done.seconds))
            ledger.parts_timed |= part != "data"
        idle_seconds = max(self._open.dispatch_seconds, self._open.host_seconds + self._open.parts.get("data", 0.0))
        ledger.compute_seconds += max(0.0, done.seconds - idle_seconds)
        if self._detailed:
            self._sum_last_minute()
        self._was_steady = True

    def _sum_last_minute(self) -> None:
        ledger, history = self.ledger, self._history
        totals = _time_totals(ledger)
        if totals[0] - history[-1][0] >= layout.PAIR_SECONDS:
            history.append(totals)
            while history[1][0] <= totals[0] - WINDOW_SECONDS:
                history.popleft()
        (
            ledger.recent_seconds,
            ledger.recent_steps,
            ledger.recent_compute_seconds,
            ledger.recent_data_seconds,
            ledger.recent_forward_seconds,
            ledger.recent_backward_seconds,
            ledger.recent_wait_seconds,
            ledger.recent_optimizer_seconds,
        ) = map(operator.sub, totals, history[0])

    def _note_duration(self, seconds: float, steps: int = 1) -> None:
        self._durations.extend([seconds] * min(steps, _USUAL_OF_STEPS))
        self.usual_seconds = sorted(self._durations)[len(self._durations) // 2]
        self.ledger.stall_limit_seconds = max(MIN_STALL_SECONDS, STALL_STEPS * self.usual_seconds)
