"""A target file for Prometheus's file discovery, which is there while the sidecar has something to show."""

import contextlib
import json
import logging
import os
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from stepmeter.errors import StepmeterError
from stepmeter.text import printable

POLL_SECONDS = 1.0
_MAX_CPU_SHARE = 0.05  # a look at thousands of ranks is slow
_EXIT_WAIT_SECONDS = 5.0
_ONE_TARGET = re.compile(r'\[\{"targets": \["[^"]+"\], "labels": \{.*\}\}\]\n')

_log = logging.getLogger("stepmeter")


class TargetFile:
    """One sidecar's file. It takes over the one that a killed sidecar left."""

    def __init__(self, path: Path, address: tuple[str, int], labels: Mapping[str, str]) -> None:
        host, port = address
        target = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        self.path = path
        self._text = json.dumps([{"targets": [target], "labels": dict(labels)}]) + "\n"
        self._failing = False

    @contextlib.contextmanager
    def kept_while(self, wanted: Callable[[], bool]) -> Iterator[None]:
        """Follow `wanted` from a thread of its own: the folder is often a network's, and may hang."""
        self._check()
        leaving = threading.Event()

        def follow() -> None:
            while not leaving.is_set():
                began = time.thread_time()
                self._update(wanted)
                leaving.wait(max(POLL_SECONDS, (time.thread_time() - began) / _MAX_CPU_SHARE))
            self._update(lambda: False)

        thread = threading.Thread(target=follow, name="stepmeter-targets", daemon=True)
        thread.start()
        try:
            yield
        finally:
            leaving.set()
            thread.join(_EXIT_WAIT_SECONDS)

    def _check(self) -> None:
        if os.path.lexists(self.path) and not _ONE_TARGET.fullmatch(self._read()):
            raise StepmeterError(f"{self.path} is not a sidecar's target file, and would be lost: name another")
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._draft().unlink()
        except OSError as error:
            raise StepmeterError(f"cannot write a target file in {self.path.parent}: {error.strerror}") from None

    def _update(self, wanted: Callable[[], bool]) -> None:
        try:
            if not wanted():
                self.path.unlink(missing_ok=True)
            elif self._read() != self._text:
                self._put_in_place()
        except (OSError, StepmeterError) as error:
            if not self._failing:
                _log.warning("%s", printable(f"cannot update the target file {self.path}, and will retry: {error}"))
            self._failing = True
        else:
            self._failing = False

    def _read(self) -> str:
        try:
            # Others may write to the folder, and a pipe under our name must not hold us up.
            descriptor = os.open(self.path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
            try:
                return os.read(descriptor, 1 << 16).decode(errors="replace")
            finally:
                os.close(descriptor)
        except OSError:
            return ""

    def _put_in_place(self) -> None:
        draft = self._draft()
        try:
            draft.replace(self.path)
        except OSError:
            draft.unlink()
            raise

    def _draft(self) -> Path:
        """The whole text, under a name that Prometheus does not read."""
        draft = self.path.with_name(f".{os.urandom(8).hex()}.new")
        try:
            with draft.open("x") as file:
                os.fchmod(file.fileno(), 0o644)  # whatever the umask: Prometheus is another user
                file.write(self._text)
        except OSError:
            with contextlib.suppress(OSError):
                draft.unlink()
            raise
        return draft
