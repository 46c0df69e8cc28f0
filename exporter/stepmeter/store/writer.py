"""Writes one rank's records, to shared memory where it can and to its own memory where it cannot."""

import contextlib
import errno
import mmap
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from time import monotonic
from zlib import crc32

from stepmeter.store import layout, locks
from stepmeter.store.folder import MAX_RANKS, make_folder, own_rank_files, rank_path, sweep
from stepmeter.store.layout import BadFileError, Contents
from stepmeter.store.ledger import Labels, Ledger, Steady
from stepmeter.store.reader import RANK_SUFFIX, lock_path, read_rank

BEAT_SECONDS = 2.0
_MAX_NAMESAKES = 1000


class Ring:
    """The file's bytes, and the place of the newest tick in them."""

    __slots__ = ("buffer", "offset", "steps", "turn_at_seconds")

    def __init__(self) -> None:
        self.buffer: bytearray | mmap.mmap = bytearray(layout.FILE_BYTES)
        self.offset = layout.RING_OFFSET
        self.steps = self.turn_at_seconds = 0.0

    def write(self, tick: Steady) -> None:
        work, detail = layout.TICK_WORK.pack(*tick[:5]), layout.TICK_DETAIL.pack(*tick[5:])
        self.store(tick.steps, tick.seconds, work, detail, crc32(work, crc32(detail)))

    def store(self, steps: float, seconds: float, work: bytes, detail: bytes, checksum: int) -> None:
        """`Meter.step` repeats these lines, since a call would cost it a tenth of its time."""
        if steps > self.steps:  # or another thread has overtaken this one
            self.steps = steps
            if seconds < self.turn_at_seconds:
                self.offset ^= layout.TICK_BYTES
            else:
                self.turn_at_seconds = seconds + layout.PAIR_SECONDS
                self.offset = layout.NEXT_PAIR[self.offset]
            layout.SEALED_TICK.pack_into(self.buffer, self.offset, work, detail, checksum)


class RankWriter:
    """Use: `claim`, `write_ledger`, `start`, any number of writes, `close`. One thread writes at a time."""

    def __init__(self, folder: Path, labels: Labels, warn: Callable[[str], None]) -> None:
        self.folder = folder
        self.labels = labels
        self.ring = Ring()
        self.wall_offset = time.time() - monotonic()
        self._warn = warn
        self._run = labels.run
        self._life_byte = 1 + int.from_bytes(os.urandom(3), "little")
        self._lineage = os.urandom(16)
        self._sequences = dict.fromkeys((layout.BEAT_SLOTS, layout.LEDGER_SLOTS, layout.LABEL_SLOTS), 0)
        self._lock: locks.Lock | None = None
        self._path: Path | None = None
        self._file_identity: tuple[int, int] | None = None
        self._closing = threading.Event()
        self._upkeep = threading.RLock()

    def claim(self) -> Contents | None:
        """Take this run and rank in the folder, and return what the last process that had them left."""
        try:
            path = self._take_name()
            predecessor = read_rank(path).contents
        except FileNotFoundError:
            return None
        except BadFileError as error:
            self._warn(f"the last rank file of this run is not carried on, because {error}")
            return None
        except OSError:
            return None  # `start` tries again, and reports it
        self._lineage = predecessor.lineage
        return predecessor

    def start(self, on_beat: Callable[[], None] = lambda: None) -> None:
        """Put the file in place, and keep it there from a background thread."""
        layout.HEADER.pack_into(self.ring.buffer, 0, layout.MAGIC, layout.VERSION, self._life_byte, self._lineage)
        self.write_labels(self.labels)
        self._keep_up()
        try:
            threading.Thread(target=self._beat, args=(on_beat,), name="stepmeter-beat", daemon=True).start()
        except RuntimeError as error:
            self._warn(f"no thread could be started ({error}), so a deleted rank file will not come back")

    def write_labels(self, labels: Labels) -> None:
        with self._upkeep:
            self.labels = labels._replace(run=self.labels.run)
            self._write(layout.LABEL_SLOTS, layout.encode_labels(self.labels))

    def write_ledger(self, ledger: Ledger) -> None:
        self._write(layout.LEDGER_SLOTS, layout.encode_ledger(ledger))

    def close(self, *, delete: bool = False) -> None:
        self._closing.set()
        if not self._upkeep.acquire(timeout=0.2):  # the folder hangs; the process's exit lets go of the lock
            return
        try:
            if not delete:
                self._keep_up()
            elif self._lock and self._path:
                with contextlib.suppress(OSError):
                    self._path.unlink()
                    self._lock.path.unlink()
            self.ring.buffer = bytearray(self.ring.buffer)
            self._let_go()
        finally:
            self._upkeep.release()

    def _write(self, slots: layout.Slots, payload: bytes) -> None:
        place, sealed = slots.seal(self._sequences[slots] + 1, payload)
        self.ring.buffer[place] = sealed
        self._sequences[slots] += 1

    def _beat(self, on_beat: Callable[[], None]) -> None:
        if self._closing.wait(BEAT_SECONDS):
            return
        sweep(self.folder)
        while True:
            with self._upkeep:
                if self._closing.is_set():
                    return
                self._keep_up()
            on_beat()
            self._closing.wait(BEAT_SECONDS)

    def _keep_up(self) -> None:
        """Give a sign of life, follow a step of the wall clock, and put back files that are gone."""
        now = monotonic()
        offset = time.time() - now
        if abs(offset - self.wall_offset) > 1 and monotonic() - now < 0.1:
            self.wall_offset = offset
        self._write(layout.BEAT_SLOTS, layout.BEAT.pack(now, self.wall_offset))
        try:
            if not (self._path and self._lock and self._lock.is_in_place()):
                self._let_go()
                self._path = self._take_name()
                self.write_labels(self.labels)
            if self._file_identity is None or locks.file_identity(self._path) != self._file_identity:
                self._put_in_place(self._path)
        except OSError as error:
            self._warn(
                f"cannot write a rank file in {self.folder} ({error.strerror or error}), so nothing is exported; "
                "set STEPMETER_DIR to a folder that can be written"
            )
            if self._lock and self._path and not os.path.lexists(self._path):
                with contextlib.suppress(OSError):
                    self._lock.path.unlink()
                self._let_go()

    def _let_go(self) -> None:
        if self._lock:
            self._lock.release()
        self._lock = self._path = self._file_identity = None

    def _take_name(self) -> Path:
        make_folder(self.folder)
        for namesake in range(1, _MAX_NAMESAKES):
            run = self._run if namesake == 1 else f"{self._run}~{namesake}"
            if path := self._try_name(run, tries=5 if namesake == 1 else 1):
                if namesake > 1:
                    self._warn(f"a live process has rank {self.labels.rank} of {self._run!r}; this one is {run!r}")
                self.labels, self._path = self.labels._replace(run=run), path
                return path
        raise OSError(errno.EEXIST, f"{_MAX_NAMESAKES} live processes have this run and rank")

    def _try_name(self, run: str, tries: int) -> Path | None:
        path = rank_path(self.folder, run, self.labels.rank)
        if not os.path.lexists(path) and len(os.listdir(self.folder)) >= MAX_RANKS:
            sweep(self.folder)
            if len(own_rank_files(self.folder)) >= MAX_RANKS:
                raise OSError(errno.EDQUOT, f"it holds the limit of {MAX_RANKS} ranks for one user")
        for _ in range(tries):  # a sweep holds a lock for a moment
            try:
                self._lock = self._lock_for(path)
            except (locks.ForeignFileError, PermissionError):  # in a shared folder, someone took the name first
                path = path.with_name(f"{path.stem}-{os.urandom(8).hex()}{RANK_SUFFIX}")
                self._lock = self._lock_for(path)
            if self._lock:
                return path
            time.sleep(0.01 * (tries > 1))
        return None

    def _lock_for(self, path: Path) -> locks.Lock | None:
        with contextlib.suppress(FileNotFoundError):
            if path.lstat().st_uid != os.geteuid() or path.is_dir():
                raise locks.ForeignFileError(f"{path} is not this user's rank file")
        lock = locks.acquire(Path(lock_path(path)))
        if lock:
            try:
                lock.add(self._life_byte)
            except OSError:
                lock.release()
                raise locks.ForeignFileError(f"another program holds a lock on {lock.path}") from None
        return lock

    def _put_in_place(self, path: Path) -> None:
        """Always a new file: truncating one that is mapped would kill its writer."""
        draft = path.with_name(f".{os.urandom(8).hex()}.new")
        descriptor = os.open(draft, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o644)
        try:
            os.fchmod(descriptor, 0o644)
            # Real bytes take their space now. A sparse file on a full disk would end in SIGBUS later.
            if os.write(descriptor, bytes(layout.FILE_BYTES)) != layout.FILE_BYTES:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            mapped = mmap.mmap(descriptor, layout.FILE_BYTES)
            ring = self.ring
            mapped[:] = ring.buffer  # no call between these two lines, so no other thread writes in between
            ring.buffer = mapped
            draft.replace(path)
            self._file_identity = locks.file_identity(descriptor)
        except BaseException:
            draft.unlink(missing_ok=True)
            raise
        finally:
            os.close(descriptor)
