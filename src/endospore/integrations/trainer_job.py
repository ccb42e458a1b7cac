"""Opening a job for a Hugging Face or Lightning trainer, in place of the process group that it would make."""

from __future__ import annotations

import contextlib
import functools
import inspect
import logging
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from endospore.diagnostics.dryrun.switch import is_dry_run
from endospore.events.log import TRAINER_FOLDER
from endospore.integrations import trainer_export
from endospore.integrations.attach import STANDBY_VARIABLE
from endospore.recovery.attached import AttachedJob
from endospore.recovery.config import RecoveryConfig
from endospore.recovery.job import open_job
from endospore.recovery.rpc.environment import Environment

_LATER = "later-training"  # A file that says that the job's state is not that of the script's first training.

_log = logging.getLogger("endospore")
_claims: list[Callable[[], bool]] = []


@dataclass(frozen=True)
class TrainerSession:
    """One call of a trainer's `train` or `fit`.

    Attributes:
        folder: The job's own folder, inside `output`.
        output: The trainer's output folder. It is the script's own, except in a drill, and in a worker that
            follows a fault, where a name made from the clock would differ.
        must_resume: A checkpoint of the trainer's, written when this launch changed its number of workers.
    """

    job: AttachedJob
    folder: Path
    output: Path
    must_resume: Path | None

    @property
    def leads(self) -> bool:
        """Whether this is rank 0 running with its peers, and not a replacement that is catching up alone."""
        return self.job.rank == 0 and not self.job.is_alone


def claim_group(is_for_trainer: Callable[[], bool]) -> None:
    """From now on, `init_process_group` opens an `AttachedJob` whenever `is_for_trainer()` says so."""
    if not _claims:
        original = dist.init_process_group
        dist.init_process_group = functools.wraps(original)(functools.partial(_init_process_group, original))
    if is_for_trainer not in _claims:
        _claims.append(is_for_trainer)


def _init_process_group(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    given, environment = inspect.signature(original).bind(*args, **kwargs).arguments, Environment.read()
    named = {part.rpartition(":")[2] for part in str(given.get("backend") or "").split(",")} - {""}
    is_the_launchers = (
        given.get("store") is None
        and given.get("rank", -1) in (-1, environment.rank)
        and given.get("world_size", -1) in (-1, environment.size)
    )
    is_possible = is_the_launchers and named <= {"gloo", "nccl"} and not (dist.is_initialized() or open_job())
    if not (is_possible and not is_dry_run() and any(claim() for claim in _claims)):
        original(*args, **kwargs)
        return
    timeout_s = max(RecoveryConfig().timeout_s, (given.get("timeout") or timedelta()).total_seconds())
    AttachedJob(max(named, default=None), RecoveryConfig(timeout_s=timeout_s))


def say(text: str) -> None:
    """Log a warning once for the whole run: on rank 0, and not again in a worker that follows a fault."""
    job = open_job()
    if os.environ.get("RANK", "0") == "0" and not (isinstance(job, AttachedJob) and job.is_heir):
        _log.warning("endospore: %s", text)


def decline(trainer: str, reason: str) -> None:
    """Tell the user why `trainer` is not attached. A job that was opened for it stops protecting anything."""
    if isinstance(job := open_job(), AttachedJob):
        job.stand_aside()
    say(f"not attached to {trainer}, since {reason}. A death restarts every worker.")


def why_unsupported(world_size: int) -> str | None:
    """Why a trainer that was set up for `world_size` ranks cannot run under a job, or None if it can."""
    job = open_job()
    if is_dry_run():
        return "this is a dry run"
    if job and not isinstance(job, AttachedJob):
        return "the script has a Job of its own"
    if world_size != Environment.read().size:
        return "it does not train the workers together"
    if not job and (dist.is_initialized() or world_size > 1):
        return "the script made the process group in a way of its own"
    return None


@contextlib.contextmanager
def training(name: str, output: Path, device: torch.device) -> Iterator[TrainerSession]:
    """Yield the session for one `train` or `fit` call, opening a job if there is none.

    Call it only if `why_unsupported` gave None. A trainer with one worker makes no process group, so its job
    is opened here and closed when the block ends.
    """
    with contextlib.ExitStack() as stack:
        job = open_job() or stack.enter_context(AttachedJob(None if device.type == "cuda" else "gloo"))
        assert isinstance(job, AttachedJob)
        if os.environ.get(STANDBY_VARIABLE) and not job.has_trained:
            job.standby()
        output, is_first = output.absolute(), not job.has_trained
        folder = Path(job.use_folder(str(output / TRAINER_FOLDER)))
        if job.is_drilled:
            output = folder / "output"
        elif job.is_heir and is_first:
            output = folder.parent
        if is_first and not job.is_drilled:
            job.on_close(functools.partial(trainer_export.export_or_warn, folder))
        if is_first and Environment.read().launch:
            say(f"attached to {name}: a dead worker is replaced in place. `--no-attach` leaves it alone.")
        resized = _handle_earlier_state(job, folder) if is_first else None
        session = TrainerSession(job, folder, output, Path(resized) if resized else None)
        if session.leads and not is_first:
            (folder / _LATER).touch()
        yield session
        job.stand_aside()
        if session.leads:
            trainer_export.discard(folder)


def _handle_earlier_state(job: AttachedJob, folder: Path) -> str | None:
    """Keep the checkpoint that earlier workers left in `folder` for the job to resume, or else export it.

    It is kept only after a fault or in a drill, at the same world size, and if it is of the script's first
    training: state from a later one would skip the first with untrained weights. Returns the exported path if
    the trainer itself must resume from it, as after a change of world size.
    """
    is_later = bool(job.from_rank_0(lambda: _LATER * (folder / _LATER).exists()))
    goes_on = (job.is_heir or job.is_drilled) and not is_later
    if is_later and not job.is_alone:
        job.forget()

    def export() -> str | None:
        if goes_on and trainer_export.saved_world_size(folder) == job.world_size:
            return None
        exported = trainer_export.export(folder)
        (folder / _LATER).unlink(missing_ok=True)
        return str(exported) if exported and goes_on else None

    return job.from_rank_0(export)
