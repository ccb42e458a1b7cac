"""`Checkpoints`: the numbered checkpoints of one run."""

from __future__ import annotations

import builtins
import logging
import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self, SupportsFloat

from endospore.api import live
from endospore.api.loading import fill
from endospore.api.saving import PreparedSave
from endospore.checkpoint import pending, step_folders
from endospore.checkpoint.commit import Destination
from endospore.checkpoint.load_report import LoadReport
from endospore.checkpoint.pending import PendingSave
from endospore.checkpoint.retention import Retention, Saved
from endospore.checkpoint.save_group import TIMEOUT_S
from endospore.checkpoint.selection import Rename, Select, Selection
from endospore.errors import CheckpointError, CheckpointNotFoundError, CorruptCheckpointError, UsageError
from endospore.formats.native.folder import preserve
from endospore.formats.native.manifest import MANIFEST_NAME, StepInfo
from endospore.formats.options import Options
from endospore.storage.locate import locate
from endospore.storage.location import Lock, PathLike

_log = logging.getLogger("endospore")


@dataclass(frozen=True)
class Resumed:
    """The checkpoint that `Checkpoints.resume` loaded.

    Attributes:
        path: Its folder: an absolute path or a URL.
        report: What did not simply match, with `strict=False`.
        skipped: The later steps that were damaged or unfinished, each with the reason.
    """

    step: int
    path: str
    report: LoadReport
    skipped: Mapping[int, str]


class Checkpoints:
    """A folder with a checkpoint for each saved step, and one writer at a time.

    A checkpoint stays while it is among the newest `keep`, is younger than `max_age_s`, or has the best
    value of `metric`. With neither `keep` nor `max_age_s`, all stay.

        checkpoints = endospore.Checkpoints("run", keep=3, metric="loss")
        resumed = checkpoints.resume(state)
        checkpoints.save(state, step=400, metrics={"loss": 0.31})
    """

    def __init__(
        self,
        folder: PathLike,
        *,
        keep: int | None = None,
        max_age_s: float | None = None,
        metric: str | None = None,
        mode: Literal["min", "max"] = "min",
        key: bytes | None = None,
        timeout_s: float = TIMEOUT_S,
    ) -> None:
        self._folder = locate(folder)
        self._retention = Retention(keep=keep, max_age_s=max_age_s, metric=metric, mode=mode)
        self._options = Options(key=key)
        self._timeout_s = timeout_s
        self._lock: Lock | None = None
        self._key_fits = False
        self._unreadable: set[str] = set()  # The names of folders in which `resume` met damage.

    # Reading: any process, at any time, with no lock.

    def list(self) -> builtins.list[Saved]:
        """The committed checkpoints, newest first."""
        return self._scan().committed

    def steps(self) -> builtins.list[int]:
        """The committed steps, newest first."""
        return [saved.step for saved in self.list()]

    def latest(self) -> Saved | None:
        """The newest committed checkpoint, if there is one. If there are only damaged ones, this raises."""
        found = self._scan()
        if found.damaged and not found.committed:
            raise self._nothing_intact({number: problem for number, _, problem in found.damaged})
        return next(iter(found.committed), None)

    def best(self) -> Saved | None:
        """The checkpoint with the best value of `metric`, if any was saved with one."""
        if self._retention.metric is None:
            raise UsageError("there is no best checkpoint without a metric. Pass metric= to Checkpoints.")
        return self._retention.best(self.list())

    def resume(
        self,
        state: Any,
        *,
        step: int | None = None,
        strict: bool = True,
        select: Select | None = None,
        rename: Rename | None = None,
        local: bool = False,
    ) -> Resumed | None:
        """Load the newest intact checkpoint, or that of `step`, into a state. None if there is none yet.

        Every rank must call this, unless `local` is set, and all load the same step. Damaged and
        unfinished checkpoints are skipped with a warning. If all are damaged, this raises.
        """
        group = live.current_save_group(local=local)
        exchange = group.new_exchange(f"resume from {self._folder}", timeout_s=self._timeout_s)
        selection = Selection(select, rename)
        pending.wait_for_save(about=str(self._folder))
        candidates = exchange.from_leader(lambda: self._candidates(step), builtins.list[_Candidate])
        skipped: dict[int, str] = {}
        for candidate in candidates:
            problem = candidate.problem
            if problem is None:
                location = self._folder / candidate.name
                try:
                    report = fill(state, location, self._options, selection, exchange, strict=strict)
                except (CorruptCheckpointError, CheckpointNotFoundError) as error:
                    problem = str(error)
                    self._unreadable.add(candidate.name)
                else:
                    return Resumed(candidate.step, str(location), report, skipped)
            skipped[candidate.step] = problem
            if group.is_leader:
                _log.warning("endospore: skipping step %d: %s", candidate.step, problem)
        if any(candidate.finished for candidate in candidates):
            raise self._nothing_intact(skipped)
        if step is not None:
            raise CheckpointNotFoundError(f"there is no checkpoint of step {step}", path=self._folder)
        return None

    def _nothing_intact(self, problems: Mapping[int, str]) -> CorruptCheckpointError:
        reasons = "".join(f"\n  step {number}: {reason}" for number, reason in problems.items())
        message = f"no intact checkpoint to resume from. To start afresh, use another folder.{reasons}"
        return CorruptCheckpointError(message, path=self._folder)

    def _candidates(self, step: int | None) -> builtins.list[_Candidate]:
        if self._folder.kind() == "file" or MANIFEST_NAME in self._folder.list():
            raise UsageError(
                f"{self._folder} is not a series, but a file or one checkpoint. Load that with `load_into`."
            )
        found = self._scan()
        candidates = [
            *(_Candidate(saved.step, locate(saved.path).name) for saved in found.committed),
            *(_Candidate(number, folder.name, problem) for number, folder, problem in found.damaged),
            *(_Candidate(n, f.name, f"{f}: the save never finished", False) for n, f in found.unfinished),
        ]
        return sorted((c for c in candidates if step in (None, c.step)), key=lambda c: -c.step)

    def _scan(self) -> step_folders.SeriesScan:
        pending.wait_for_save(about=str(self._folder))
        return step_folders.scan_series(self._folder, self._options.key)

    # Writing: the lowest rank takes the folder's lock at the first write, and holds it until `close`.

    def save(
        self,
        state: Any,
        step: int,
        *,
        metrics: Mapping[str, SupportsFloat] | None = None,
        local: bool = False,
    ) -> None:
        """Save a step as `endospore.save` does, then prune. Checkpoints of later steps are set aside."""
        self._prepare(state, step, metrics, local).run()

    def save_async(
        self,
        state: Any,
        step: int,
        *,
        metrics: Mapping[str, SupportsFloat] | None = None,
        local: bool = False,
    ) -> PendingSave:
        """As `save`, in the background; see `endospore.save_async`."""
        return self._prepare(state, step, metrics, local).start()

    def rollback(self, step: int, *, local: bool = False) -> None:
        """Set aside the checkpoints after `step`, so that none is resumed from. Every rank calls this.

        They can still be loaded by path, until training passes their steps again.
        """
        step = _step(step)
        exchange = live.current_save_group(local=local).new_exchange(
            f"roll back {self._folder}", timeout_s=self._timeout_s
        )
        pending.wait_for_save(about=str(self._folder))

        def abandon() -> None:
            self.lock()
            self._preserve_unreadable()
            self._abandon_after(step_folders.scan_series(self._folder, self._options.key), step)

        exchange.from_leader(abandon, None)

    def lock(self, *, wait_s: float = 0.0) -> None:
        """Become the folder's writer now, not at the first save. Raises `LockedError` if it has one."""
        if self._lock is None:
            self._lock = self._folder.lock(wait_s=wait_s)
        self._lock.check()

    def close(self) -> None:
        """Wait for a background save, and give up the lock. Raises that save's error if nobody has."""
        try:
            pending.wait_for_save(about=str(self._folder))
        finally:
            lock, self._lock = self._lock, None
            if lock is not None:
                lock.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Checkpoints({str(self._folder)!r})"

    def _prepare(
        self, state: Any, step: int, metrics: Mapping[str, SupportsFloat] | None, local: bool
    ) -> PreparedSave:
        stamp = StepInfo(_step(step), _metrics(metrics or {}))
        if stamp.metrics and self._retention.metric not in (None, *stamp.metrics):
            _log.warning(
                "endospore: step %d has no metric %r, so it cannot be best", step, self._retention.metric
            )
        destination = destination_of(self, stamp.step, stamp.metrics)
        return PreparedSave(
            state, destination, live.current_save_group(local=local), Selection(), self._timeout_s
        )

    def _before_save(self) -> None:
        self.lock()
        if not self._key_fits:  # a series under another key is refused before anything is written
            step_folders.scan_series(self._folder, self._options.key)
            self._key_fits = True
        self._preserve_unreadable()

    def _preserve_unreadable(self) -> None:
        """Protect the checkpoints in which `resume` met damage from being pruned or overwritten."""
        for name in sorted(self._unreadable):
            preserve(self._folder / name)
            self._unreadable.discard(name)

    def _after_save(self, step: int) -> None:
        folder = step_folders.step_folder(self._folder, step)
        (folder / step_folders.ABANDONED_NAME).delete()
        found = step_folders.scan_series(self._folder, self._options.key)
        self._abandon_after(found, step)
        try:
            step_folders.prune(found, step, self._retention)
        except CheckpointError as error:  # the checkpoint is durable, and the next save prunes again
            _log.warning("endospore: could not prune old checkpoints: %s", error)

    def _abandon_after(self, found: step_folders.SeriesScan, step: int) -> None:
        if steps := step_folders.abandon_after(found, step):
            _log.warning(
                "endospore: %s is back at step %d; steps %s are set aside", self._folder, step, steps
            )


def destination_of(
    checkpoints: Checkpoints, step: int, metrics: Mapping[str, str] | None = None
) -> Destination:
    """The `Destination` for a step of a series. A save there locks the series first, and prunes it after."""
    return Destination(
        location=step_folders.step_folder(checkpoints._folder, step),
        options=checkpoints._options,
        stamp=StepInfo(step, dict(metrics or {})),
        before=checkpoints._before_save,
        after=lambda: checkpoints._after_save(step),
    )


class _Candidate(NamedTuple):
    """A step that `resume` may load. One with a `problem` is known to be unusable, and is only reported."""

    step: int
    name: str
    problem: str | None = None
    finished: bool = True


def _step(step: Any) -> int:
    if isinstance(step, bool) or not hasattr(step, "__index__") or not 0 <= operator.index(step) < 1 << 63:
        raise UsageError(f"step must be a whole number from 0 up, got {step!r:.80}")
    return operator.index(step)


def _metrics(metrics: Mapping[str, Any]) -> dict[str, str]:
    try:
        return {str(k): repr(float(v.item() if hasattr(v, "item") else v)) for k, v in metrics.items()}
    except (AttributeError, TypeError, ValueError, RuntimeError) as error:
        raise UsageError(f"metrics must map each name to one number: {error}") from error
