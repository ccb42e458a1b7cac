"""`BackupAndRestore` and `OnRequestExit`: MindSpore's callbacks that set up a job's saving and stopping."""

from __future__ import annotations

import contextlib
import json
import logging
import signal
import threading
import time
from pathlib import Path
from types import TracebackType
from typing import Literal, Self

from endospore.api.checkpoint_series import Checkpoints
from endospore.api.saving import save
from endospore.errors import UsageError
from endospore.formats.native.folder import remove_folder
from endospore.recovery.protocol.messages import RESUME_ME
from endospore.recovery.runtime.signals import STOP_SIGNALS
from endospore.storage.locate import locate
from endospore.storage.location import PathLike
from endospore.train.callbacks.model_checkpoint import PREFIX_NOTE
from endospore.train.checks import require_count
from endospore.train.context import Callback, RunContext

_POLL_S = 1.0
_MOST_CONFIG_BYTES = 1 << 16

_log = logging.getLogger("endospore")


class BackupAndRestore(Callback):
    """Makes `backup_dir` the run's folder, which is saved to after every `save_freq` steps, or each epoch.

    With `delete_checkpoint`, its checkpoints go once the run is complete, so the next one starts afresh.
    """

    def __init__(
        self,
        backup_dir: PathLike,
        save_freq: int | Literal["epoch"] = "epoch",
        delete_checkpoint: bool = True,
    ) -> None:
        require_count("save_freq", None if save_freq == "epoch" else save_freq, least=1)
        self.backup_dir, self.save_freq, self._deletes = str(locate(backup_dir)), save_freq, delete_checkpoint
        self._complete: str | None = None

    def on_train_end(self, run: RunContext) -> None:
        if self._deletes and run.rank == 0 and run.job:
            self._complete = run.job.folder

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        folder, self._complete = self._complete, None
        if folder and error is None:
            for saved in reversed(Checkpoints(folder).list()):  # The newest goes last.
                remove_folder(locate(saved.path))
            for name in locate(folder).list():  # Or the next run would write over this one's weights.
                if name.startswith(PREFIX_NOTE):
                    (locate(folder) / name).delete()


class OnRequestExit(Callback):
    """Adds ways to ask a run to save and exit with status 75, as SIGTERM and SIGUSR1 do anyway.

    Args:
        save_ckpt: Also write the weights to `<directory>/<file_name>_train.ckpt`.
        sig: The signal to obey.
        config_file: A JSON file. The run exits soon after it has `{"GracefulExit": 1}`.
    """

    def __init__(
        self,
        save_ckpt: bool = True,
        *,
        file_name: str = "Net",
        directory: PathLike = "./",
        sig: int = signal.SIGTERM,
        config_file: str | Path | None = None,
    ) -> None:
        if not file_name or "/" in file_name:
            raise UsageError(f"file_name must be the start of a file's name, not {file_name!r}.")
        if sig not in signal.valid_signals() or sig in (signal.SIGKILL, signal.SIGSTOP):
            raise UsageError(f"{sig!r} is not a signal that a process can handle.")
        self._path = locate(directory) / f"{file_name}_train.ckpt" if save_ckpt else None
        self._signal, self._config_file = sig, config_file and Path(config_file)
        self._run: RunContext | None = None
        self._handling = contextlib.ExitStack()
        self._polled = 0.0
        self._complaint = ""

    def __enter__(self) -> Self:
        if self._signal not in STOP_SIGNALS:
            if threading.current_thread() is not threading.main_thread():
                raise UsageError("only the main thread can handle a signal.")
            earlier = signal.signal(self._signal, lambda *_: self._request())
            self._handling.callback(signal.signal, self._signal, earlier or signal.SIG_DFL)
        return self

    def on_train_begin(self, run: RunContext) -> None:
        self._run, self._polled = run, time.monotonic() - _POLL_S

    def on_train_step_begin(self, run: RunContext) -> None:
        if self._config_file and time.monotonic() - self._polled >= _POLL_S:
            self._polled = time.monotonic()
            if self._file_asks(self._config_file):
                self._request()

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        run, self._run = self._run, None
        with self._handling:
            if run and self._path and isinstance(error, SystemExit) and error.code == RESUME_ME:
                save(run.network, self._path)

    def _request(self) -> None:
        if self._run and self._run.job:
            self._run.job.request_stop()

    def _file_asks(self, path: Path) -> bool:
        """Whether the file sets `GracefulExit`. It may be missing. A malformed one is logged once."""
        try:
            with path.open("rb") as file:
                value = json.loads(file.read(_MOST_CONFIG_BYTES) or b"{}").get("GracefulExit", 0)
            if value in (0, 1):
                return bool(value)
            complaint = f"GracefulExit is {value!r:.40}"
        except FileNotFoundError:
            return False
        except (OSError, ValueError, AttributeError, RecursionError) as error:
            complaint = str(error)
        if complaint != self._complaint:
            self._complaint = complaint
            _log.warning('endospore: %s is passed over (%s). Write {"GracefulExit": 1}.', path, complaint)
        return False
