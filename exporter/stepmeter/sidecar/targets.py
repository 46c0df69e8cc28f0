"""A target file for Prometheus's file discovery, which is there while the sidecar has something to show."""

import contextlib
import json
import logging
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from stepmeter.errors import StepmeterError
from stepmeter.text import printable

POLL_SECONDS = 1.0
_EXIT_WAIT_SECONDS = 5.0

_log = logging.getLogger("stepmeter")


class TargetFile:
    """Named after its address, so that a sidecar takes over the file that a killed one on that address left."""

    def __init__(self, directory: Path, address: tuple[str, int], labels: Mapping[str, str]) -> None:
        host, port = address
        target = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        self.path = directory / f"{host}_{port}.json"
        self._text = json.dumps([{"targets": [target], "labels": dict(labels)}]) + "\n"
        self._failing = False

    @contextlib.contextmanager
    def kept_while(self, wanted: Callable[[], bool]) -> Iterator[None]:
        """Follow `wanted` from a thread of its own: the folder is often a network's, and may hang."""
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._draft().unlink()
        except OSError as error:
            raise StepmeterError(f"cannot write a target file in {self.path.parent}: {error.strerror}") from None
        leaving = threading.Event()

        def follow() -> None:
            while not leaving.is_set():
                self._update(wanted)
                leaving.wait(POLL_SECONDS)
            self._update(lambda: False)

        thread = threading.Thread(target=follow, name="stepmeter-targets", daemon=True)
        thread.start()
        try:
            yield
        finally:
            leaving.set()
            thread.join(_EXIT_WAIT_SECONDS)

    def _update(self, wanted: Callable[[], bool]) -> None:
        try:
            if not wanted():
                self.path.unlink(missing_ok=True)
            elif not self._is_in_place():
                self._put_in_place()
        except (OSError, StepmeterError) as error:
            if not self._failing:
                _log.warning("%s", printable(f"cannot update the target file {self.path}, and will retry: {error}"))
            self._failing = True
        else:
            self._failing = False

    def _is_in_place(self) -> bool:
        expected = self._text.encode()
        try:
            # Others may write to the folder, and a pipe under our name must not hold us up.
            with open(os.open(self.path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW), "rb") as file:
                return file.read(len(expected) + 1) == expected
        except OSError:
            return False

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
