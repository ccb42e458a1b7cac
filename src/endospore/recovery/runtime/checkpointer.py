"""A rank's snapshots and checkpoints: taking them beside the next step, and loading them."""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from endospore.api import live
from endospore.api.checkpoint_series import Checkpoints, destination_of
from endospore.checkpoint import pending, step_folders
from endospore.checkpoint.commit import Destination, commit
from endospore.checkpoint.save_group import SaveGroup
from endospore.checkpoint.selection import Selection
from endospore.checkpoint.shard_writer import Stage
from endospore.checkpoint.state_capture import LiveSource
from endospore.errors import (
    CheckpointError,
    CorruptCheckpointError,
    LockedError,
    MismatchError,
    RecoveryError,
)
from endospore.pytorch import devices
from endospore.pytorch.state import training
from endospore.pytorch.state.fingerprints import Fingerprint
from endospore.pytorch.state.restore import restore
from endospore.pytorch.state.serialization import unpack
from endospore.pytorch.state.source import TorchSource
from endospore.recovery.hostmem.stores import RankStores
from endospore.recovery.protocol import messages as m
from endospore.recovery.runtime.session import WorkerSession, phase
from endospore.recovery.state import job_state, records, snapshots
from endospore.recovery.state.job_state import JOB_KEY, JobState
from endospore.recovery.state.rank_state import STATE, put_in_place
from endospore.recovery.state.records import Record
from endospore.recovery.state.registry import Registry
from endospore.recovery.state.snapshots import Snapshot, Snapshots, Use
from endospore.storage.locate import locate
from endospore.tensors.dtypes import Array
from endospore.tensors.memory import snapshot_bytes
from endospore.tensors.tensor_source import Read, TensorSource

_BACKGROUND_BYTES = 32 << 20  # A smaller snapshot is taken at once.
_MOST_GROWTH = 5.0  # As Adam's state brings. A tiny snapshot's cost is mostly fixed, and does not scale.
_COSTS_KEPT = 3

_log = logging.getLogger("endospore")


class Checkpointer:
    """Has no folder until `use_folder`.

    Attributes:
        saves: The end of a loop is saved. A stop and a last breath are, in any job with a folder.
        snapshot_at: The boundary of the last snapshot, once this rank's share is whole.
        writes_early: The script has been seen to change bulk state before the gate, so no copy of it may run
            beside a step.
    """

    def __init__(self, session: WorkerSession, registry: Registry, stores: RankStores) -> None:
        self.saves = False
        self.snapshots = Snapshots(stores, session.rank)
        self.snapshot_at: m.Point | None = None
        self.writes_early = False
        self._session, self._registry, self._stores = session, registry, stores
        self._folder: str | None = None
        self._checkpoints: Checkpoints | None = None
        self._saving: tuple[m.Point, pending.PendingSave] | None = None
        self._stall_s = 0.0
        self._costs: Sequence[tuple[float, tuple[int, int]]] = ()  # Seconds, and the fingerprint's size.
        self._copied_beside: m.Point | None = None
        self._copying: Future[None] | None = None
        self._sealing: Future[None] | None = None
        self._copier = ThreadPoolExecutor(1, "endospore-snapshot")
        self._pins = devices.Pins()

    def use_folder(self, folder: str, checkpoints: Checkpoints, *, saves: bool) -> None:
        """Look for checkpoints in `folder`, and put any there."""
        self._folder, self._checkpoints, self.saves = folder, checkpoints, saves

    # Writing.

    def snapshot(
        self,
        record: Record,
        fingerprint: Fingerprint,
        *,
        use: Use = "resume",
        whole: Callable[[], Record | None] | None = None,
    ) -> None:
        """Start a snapshot of the live state. If that changes before `wait_staged`, it is dropped.

        `whole` is given if the record is still on its way from a device. It waits for that, and returns None
        if the boundary is not to be kept.
        """
        self.wait_staged()
        with phase("snapshot"), self._session.slow():
            began, worker = time.perf_counter(), self._session.worker
            objects = self._registry.objects.items() if whole else ()
            scalers = [name for name, value in objects if training.is_scaler_on_device(value)]
            taken, source = self._live(record, fingerprint, scalers)
            is_large = snapshot_bytes(source.tensors) > _BACKGROUND_BYTES
            if in_background := (is_large or bool(whole)) and not self.writes_early:
                source.freeze()
            unchanged = partial(fingerprint.looks_unchanged, beside=True) if in_background else lambda: True
            write = partial(self.snapshots.write, keep=worker.kept, unchanged=unchanged, use=use)
            if source.cuda_device:
                write = partial(write, pin=partial(self._pins.keep, source.cuda_device))
            sharers, capture_s = worker.replicas.on_host, time.perf_counter() - began
            self.snapshot_at, self._copied_beside = None, record.point if in_background else None

            def copy() -> None:
                if (full := whole() if whole else record) is None:
                    return
                taken.contents.tree.update({name: unpack(full.entries[STATE + name]) for name in scalers})
                if (seal := write(replace(taken, record=full), sharers)) is None:
                    self.writes_early = True
                elif is_large:
                    self._sealing = self._copier.submit(finish, seal)
                else:
                    finish(seal)

            def finish(seal: Callable[[], float]) -> None:
                cost_s = capture_s + seal()
                if use == "resume":
                    self._costs = [*self._costs, (cost_s, fingerprint.size)][-_COSTS_KEPT:]
                    self.snapshot_at = record.point

            if in_background:
                self._copying = self._copier.submit(copy)
            else:
                copy()

    def snapshot_s(self, fingerprint: Fingerprint) -> float:
        """Estimate a snapshot's cost as the least of the last few, each scaled by the state's growth since.

        One that met a busy host would otherwise put off the next, and so its own correction.
        """
        return min((cost_s * _growth(size, fingerprint.size) for cost_s, size in self._costs), default=0.0)

    def drop_if_copied_beside(self, point: m.Point) -> None:
        """Drop the snapshot of `point` if it was copied while a step was writing to bulk state."""
        if self._copied_beside == point:
            self.wait_staged()
            self.snapshots.drop(lambda at: at == point)
            self.snapshot_at = None

    def save(self, record: Record, fingerprint: Fingerprint, verify: Callable[[], None]) -> None:
        """Start a collective save of the live state. If that changes before `wait_staged`, it is a fault.

        `verify` runs on the save's thread, before anything is written. Its `RecoveryError` ends the save.
        """
        self.finish_save()
        with phase("save"), self._waiting_for_storage():
            taken, source = self._live(record, fingerprint)
            beside_step = not self.writes_early

            def check() -> None:
                verify()
                self._require_unchanged(fingerprint, beside_step=beside_step)

            self._start_save(taken, _Watched(source, check))
        if self.writes_early:
            self.wait_staged(sealed=False)

    def save_snapshot(self, point: m.Point) -> None:
        """Start a collective save of a snapshot."""
        if (taken := self.snapshots.read(point)) is None:
            raise RecoveryError(f"the state after step {point.step} has changed since, and has no snapshot.")
        with phase("save"), self._waiting_for_storage():
            self._start_save(taken, LiveSource())

    @property
    def is_sealing(self) -> bool:
        """Whether the last snapshot is copied, but may still lack its checksum or its buddy's copy."""
        return self._sealing is not None

    def wait_staged(self, *, sealed: bool = True) -> None:
        """Wait until the state may change, and with `sealed`, until the last snapshot is whole.

        A failed save raises here, unless a fault is what ended it.
        """
        if self._copying:
            copying, self._copying = self._copying, None
            with self._session.slow():
                copying.result(self._session.config.timeout_s)
        if self._sealing and (sealed or self._sealing.done()):
            sealing, self._sealing = self._sealing, None
            with self._session.slow():
                sealing.result(self._session.config.timeout_s)
        if self._saving and self._saving[1].done():
            self.finish_save()
        elif self._saving:
            with self._waiting_for_storage():
                self._saving[1].wait_staged()

    def finish_save(self) -> None:
        if self._saving:
            (point, save), self._saving = self._saving, None
            with self._waiting_for_storage():
                save.result()
                if self._session.rank == 0:
                    self._session.send(m.SaveDone(point, self._stall_s))
            self._stall_s = 0.0

    def settle(self) -> None:
        """Let all background work end, the script's own save included."""
        self.wait_staged()
        self.finish_save()
        with self._waiting_for_storage():
            pending.wait_for_save()

    def close(self) -> None:
        self._copier.shutdown()
        self._pins.release()

    def _live(
        self, record: Record, fingerprint: Fingerprint, blank: Sequence[str] = ()
    ) -> tuple[Snapshot, TorchSource]:
        contents, watched = self._registry.capture(blank=blank), fingerprint.addresses
        source = contents.source
        assert isinstance(source, TorchSource)
        source.volatile.update(
            name for name in source.tensors if source.local(name).data_ptr() not in watched
        )
        return Snapshot(record, contents, source.volatile), source

    def _require_unchanged(self, fingerprint: Fingerprint, *, beside_step: bool) -> None:
        if fingerprint.looks_unchanged(beside=True):
            return
        if not beside_step:  # Another try would fare no better.
            raise CheckpointError(
                "the weights changed while they were being saved, although the loop was waiting. Another "
                "thread or process writes to them, which a job cannot keep in step with.",
                path=self._folder,
            )
        self.writes_early = True
        raise RecoveryError("the script changed weights before the update, while they were being saved")

    def _start_save(self, taken: Snapshot, source: LiveSource) -> None:
        assert self._checkpoints is not None
        point = taken.record.point
        destination = destination_of(self._checkpoints, point.step)
        by_rank = {self._session.rank: taken.record}
        write = self._writer(taken, by_rank, live.current_save_group(local=False), destination)
        self._saving = point, pending.start(destination.location, source, write)

    def _writer(
        self, taken: Snapshot, by_rank: Mapping[int, Record], save_group: SaveGroup, destination: Destination
    ) -> Callable[[Stage], None]:
        """Returns what writes this rank's part."""
        exchange = save_group.new_exchange(
            f"save {destination.location}", timeout_s=self._session.config.timeout_s
        )
        contents, volatile, role = snapshots.to_save(
            taken, by_rank, self._session.size, leads=save_group.is_leader
        )

        def write(stage: Stage) -> None:
            def staged(source: TensorSource) -> TensorSource:
                return (
                    _Interruptible(stage(source), save_group.check) if save_group.size > 1 else stage(source)
                )

            commit(contents, destination, exchange, volatile=volatile, stage=staged, role=role)

        return write

    # Loading.

    def newest_checkpoint(self) -> int:
        """Return the newest checkpoint's step, or 0.

        A damaged one counts, so that loading names the damage and the folder is not started afresh.
        """
        return max(self._checkpoint_steps(), default=0)

    def open_checkpoint(self, before: int | None = None) -> JobState | None:
        """With all ranks, read the records of the newest checkpoint that has them. None after a fault."""
        assert self._checkpoints is not None
        state: dict[str, Any] = {JOB_KEY: None}
        session, own = self._session, job_state.own_names(self._session.rank)
        with self._waiting_for_storage():
            steps = [None] if before is None else [s for s in self._checkpoint_steps() if s < before]
            for step in steps:
                with contextlib.suppress(*([] if step == steps[-1] else [CorruptCheckpointError])):
                    if resumed := self._checkpoints.resume(state, step=step, select=own):
                        if (
                            state[JOB_KEY].get("version") == 1
                            or state[JOB_KEY].get("world_size") != session.size
                        ):
                            state[JOB_KEY] = None
                            self._checkpoints.resume(state, step=resumed.step, select=[JOB_KEY])
                        return job_state.read(state[JOB_KEY], session.rank, session.size, resumed.path)
            raise CorruptCheckpointError("no intact checkpoint to resume from", path=self._folder)
        return None

    def load_checkpoint(self, saved: JobState) -> bool:
        """With all ranks, load the bulk state. Returns False after a fault."""
        assert self._checkpoints is not None
        resume = partial(self._checkpoints.resume, step=saved.record.point.step)
        with self._waiting_for_storage():
            if state := self._target(saved.record):
                resume(state, select=list(state))
            return True
        return False

    def load_by_name(self, step: int, names: set[str]) -> None:
        """With all ranks, load objects as the rank that led the save had them."""
        assert self._checkpoints is not None
        registry = self._registry
        objects = registry.protected | dict(registry.optimizers())
        state = {name: value for name, value in objects.items() if STATE + name in names}
        state = {name: value for name, value in state.items() if not isinstance(value, torch.nn.Module)}
        with self._waiting_for_storage():
            if loaded := dict(state):
                self._checkpoints.resume(loaded, step=step, select=list(state))
            for name, value in state.items():
                if loaded[name] is not value:
                    put_in_place(value, loaded[name])

    def load_snapshot(self, point: m.Point) -> bool:
        """Returns False, with the snapshot dropped, if it turns out to be damaged."""
        if (taken := self.snapshots.read(point)) is None:
            self.snapshots.drop(lambda at: at == point)
            return False
        if state := self._target(taken.record):
            restore(state, taken.contents, Selection(list(state)))
        return True

    def set_aside_after(self, step: int) -> None:
        assert self._checkpoints is not None
        with self._waiting_for_storage():
            self._checkpoints.rollback(step)

    def _checkpoint_steps(self) -> list[int]:
        if self._folder is None:
            return []
        found = step_folders.scan_series(locate(self._folder), None)
        return sorted({*(saved.step for saved in found.committed), *(n for n, _, _ in found.damaged)})[::-1]

    def _target(self, record: Record) -> dict[str, Any]:
        """Return the bulk state to load: what both this job and the one that saved have."""
        registry, state = self._registry, self._registry.bulk_state()
        if record.bulk is None:  # Version 1 has only what was protected.
            return {
                name: value
                for name, value in state.items()
                if name.split(".")[0] in registry.protected
                and (STATE + name in record.entries or not isinstance(value, torch.nn.Module))
            }
        added, dropped = sorted(state.keys() - set(record.bulk)), sorted(set(record.bulk) - state.keys())
        if added and dropped:
            raise MismatchError(
                f"this job has {added}, where the one that saved had {dropped}. Give the state its old name "
                "with `job.protect`, or use a new folder and take what fits with `load_into`.",
                path=self._folder,
                missing=added,
                unexpected=dropped,
            )
        return {name: value for name, value in state.items() if name not in added}

    # The last breath.

    def last_breath(self, order: m.Salvage | None, intact: tuple[Record, Fingerprint] | None) -> int:
        """Save the newest whole state with no help from dead ranks. Returns the newest step that is saved.

        `intact` is the boundary that the live state is still at, if any. With no `order` the coordinator is
        gone, and the survivor that gets the folder's lock writes alone.
        """
        session, stores = self._session, self._stores
        newest = max([*self.snapshots.held(), *([intact[0].point] if intact else [])], default=m.Point(0))
        if self._folder is None or (order is None and not self._inherit_folder(newest.step)):
            return 0
        saved = self.newest_checkpoint()
        if intact and intact[0].point.step > saved and (order is None or order.point):
            record, writers = intact[0], order.writers if order else (session.rank,)
            found = (records.read(slots).get(record.point) for slots in stores.by_rank)
            by_rank = {rank: r for rank, r in enumerate(found if stores.records else [record]) if r}
            held = {by_rank[rank].bulk_key for rank in writers if rank in by_rank}
            if len(by_rank) == session.size and all(r.bulk_key in held for r in by_rank.values()):
                save_group = SaveGroup(
                    session.present_store,
                    session.rank,
                    writers,
                    prefix=f"last-breath/{session.comm.generation}",
                )
                destination = job_state.last_breath_destination(self._folder, record.point.step)
                self._writer(self._live(*intact)[0], by_rank, save_group, destination)(_unstaged)
                return record.point.step
        if order and session.rank != order.writers[0]:
            return saved
        return snapshots.write_checkpoint(stores.on_host, stores.by_rank, self._folder, after=saved) or saved

    def _inherit_folder(self, step: int) -> bool:
        """Wait to become the folder's writer, unless `step` gets saved first.

        The lock picks one of the survivors, and keeps them all out if the job is going on without them.
        """
        deadline = time.monotonic() + job_state.INHERITANCE_WAIT_S
        while self._checkpoints and self.newest_checkpoint() < step and time.monotonic() < deadline:
            with contextlib.suppress(LockedError):
                self._checkpoints.lock(wait_s=0.5)
                return True
        return False

    @contextlib.contextmanager
    def _waiting_for_storage(self) -> Iterator[None]:
        """Time the wait, and pass over its failure if a fault in the job is the cause."""
        began = time.perf_counter()
        try:
            with self._session.saving():
                yield
        except (RecoveryError, dist.DistError, CheckpointError) as error:
            if isinstance(error, CheckpointError) and not isinstance(error.__cause__, dist.DistError):
                raise  # It is not the store that has failed.
            self._session.comm.fail(self._session.comm.generation)
        finally:
            self._stall_s += time.perf_counter() - began


class _Watched(LiveSource):
    """A live source whose changes during a save are found by fingerprint, not by version counters."""

    def __init__(self, source: LiveSource, check: Callable[[], None]) -> None:
        super().__init__()
        self.freeze, self.allocator = source.freeze, source.allocator  # type: ignore[method-assign]
        self._check = check

    def changed(self) -> list[str]:
        self._check()
        return []


class _Interruptible(TensorSource):
    """Ends the writing of a share once `check` raises, so that no recovery waits for a doomed save."""

    def __init__(self, source: TensorSource, check: Callable[[], object]) -> None:
        self.tensors, self._source, self._check = source.tensors, source, check

    def read(self, reads: Sequence[Read]) -> None:
        self._source.read(reads)

    def view(self, name: str, shard: int) -> Array | None:
        self._check()
        return self._source.view(name, shard)


def _growth(before: tuple[int, int], after: tuple[int, int]) -> float:
    factors = (now / max(1, then) for then, now in zip(before, after, strict=True))
    return min(max(1.0, *factors), _MOST_GROWTH)


def _unstaged(source: TensorSource) -> TensorSource:
    return source
