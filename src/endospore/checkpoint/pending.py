"""Background saves.

A process runs one at a time, and copies its tensors into a buffer that the next save reuses. An error that
nobody asks for is raised by the next save, or makes the process exit with status 1.
"""

from __future__ import annotations

import atexit
import contextlib
import logging
import os
import sys
import threading
import traceback
from collections.abc import Callable

from endospore.checkpoint.shard_writer import Stage
from endospore.checkpoint.state_capture import LiveSource
from endospore.errors import RankTimeoutError, UsageError
from endospore.storage.location import Location
from endospore.tensors.dtypes import Array
from endospore.tensors.memory import snapshot, snapshot_bytes
from endospore.tensors.tensor_source import TensorSource

_log = logging.getLogger("endospore")


class PendingSave:
    """A save in progress. If nobody asks for its error, the next save raises it, or the process exits 1.

    Attributes:
        path: Where it is saving to: an absolute path or a URL.
    """

    path: str

    def __init__(self, location: Location) -> None:
        self.path = str(location)
        self._staged = threading.Event()
        self._done = threading.Event()
        self._copied = False
        self._error: BaseException | None = None
        self._reported = False
        self._pid = os.getpid()

    def wait_staged(self, timeout_s: float | None = None) -> None:
        """Wait until the tensors have been copied, and may change. Raises if the save failed before that."""
        self._wait(self._staged, timeout_s)
        if not self._copied:
            self.result()

    def result(self, timeout_s: float | None = None) -> None:
        """Wait until the checkpoint is durable, or raise what stopped it."""
        self._wait(self._done, timeout_s)
        if self._error is not None:
            self._reported = True
            raise self._error

    def done(self) -> bool:
        """Whether `result` would return or raise at once."""
        return self._done.is_set()

    def _wait(self, event: threading.Event, timeout_s: float | None) -> None:
        if not event.is_set() and self._pid != os.getpid():
            raise UsageError(f"the save to {self.path} belongs to the process that this one was forked from")
        if not event.wait(timeout_s):
            raise RankTimeoutError(f"the save to {self.path} is still running after {timeout_s:g} s")

    def __repr__(self) -> str:
        state = "running" if not self.done() else "failed" if self._error else "durable"
        return f"<PendingSave {self.path!r}, {state}>"


class _Background:
    """This process's latest background save, and the buffer that each is staged in."""

    def __init__(self) -> None:
        self.turn = threading.RLock()
        self.latest: PendingSave | None = None
        self.buffer: Array | None = None
        self.allocator: Callable[[int], Array] | None = None
        self.watching_exit = False

    def stage(self, live: LiveSource, source: TensorSource) -> TensorSource:
        """Copy `source` into the buffer and return the copy. Raises if `live` was changed meanwhile."""
        nbytes, allocator = snapshot_bytes(source.tensors), live.allocator()
        if (
            self.buffer is None
            or allocator is not self.allocator
            or not nbytes <= len(self.buffer) <= max(4 * nbytes, 64 << 20)
        ):
            self.buffer = None  # free the old one first
            self.buffer, self.allocator = allocator(nbytes), allocator
        copy = snapshot(source, self.buffer)
        if changed := live.changed():
            raise UsageError(
                f"{changed[0]!r} was changed while `save_async` was copying it, so nothing was saved. "
                "Call `wait_staged()` on the pending save before the optimizer's step."
            )
        return copy


_background = _Background()


def start(location: Location, live: LiveSource, save: Callable[[Stage], None]) -> PendingSave:
    """Wait for the previous background save, freeze `live`, and run `save` on a new thread.

    `save` is given the function that copies the tensors to write. `wait_staged` returns once that has run.
    """
    pending = PendingSave(location)

    def stage(source: TensorSource) -> TensorSource:
        copy = _background.stage(live, source)
        pending._copied = True
        pending._staged.set()
        return copy

    def run() -> None:
        try:
            save(stage)
        except BaseException as error:  # handed to whoever waits
            pending._error = error
            _log.error("endospore: the background save to %s failed: %s", location, error)
        finally:
            pending._done.set()
            pending._staged.set()

    with _background.turn:
        wait_for_save()
        live.freeze()
        _watch_exit()
        threading.Thread(target=run, name="endospore-save", daemon=False).start()
        _background.latest = pending
    return pending


def wait_for_save(*, about: str | None = None) -> None:
    """Wait for this process's background save, and raise its error unless that has been raised before.

    With `about`, raise it only if the save was to that path or to somewhere under it.
    """
    pending = _background.latest
    if pending is not None:
        pending._done.wait()
        concerns = about is None or f"{pending.path}/".startswith((f"{about}/", f"{about}{os.sep}"))
        if concerns and not pending._reported:
            pending.result()


def _watch_exit() -> None:
    """Have `_exit_if_unreported` also run in a child of `multiprocessing`, which skips `atexit`."""
    multiprocessing = sys.modules.get("multiprocessing")
    if not _background.watching_exit and multiprocessing and multiprocessing.parent_process():
        from multiprocessing.util import Finalize

        Finalize(None, _exit_if_unreported, exitpriority=-100)
    _background.watching_exit = True


@atexit.register
def _exit_if_unreported() -> None:
    try:
        wait_for_save()
    except BaseException as error:
        print("endospore: a background save failed, and nothing asked for its result.", file=sys.stderr)
        traceback.print_exception(error)
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        os._exit(1)  # an exit handler has no other way to set the status


def _forget() -> None:
    global _background
    _background = _Background()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
