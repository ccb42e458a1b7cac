"""Running one Lightning `fit` under a job: opening the job, resuming, and registering the state."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import msgspec

from endospore.errors import RecoveryError
from endospore.integrations import trainer_job
from endospore.integrations.lightning import (
    export,
    fit_checkpoints,
    followed_objects,
    launch_values,
    loggers,
    state,
)
from endospore.integrations.lightning.library import overrides, part, replaced, wrapped
from endospore.integrations.lightning.loop import Epochs
from endospore.integrations.trainer_job import TrainerSession
from endospore.pytorch.state import generators
from endospore.recovery import observer
from endospore.recovery.job import open_job
from endospore.recovery.protocol.messages import RESUME_ME
from endospore.recovery.runtime.cursor import Cursor, for_another_world_size

NAME = "Lightning's Trainer"

_STATED = "lightning"  # The followed object that has the states of callbacks and of the datamodule.


class AttachedFit:
    """Replaces some methods on one trainer's loops, strategy and connectors for the length of a `fit`."""

    _training: TrainerSession
    _epochs: Epochs

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._stack = trainer, contextlib.ExitStack()
        self._select: Callable[[], Any] = lambda: None
        self._changed: set[str] = set()  # Attributes that work which a replacement leaves out has changed.
        self._lacks_checkpoint = self._wants_last = False
        self._places: list[tuple[bytes, bytes]] = []

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        trainer = self._trainer
        with self._stack:
            self._install(
                wrapped(trainer._checkpoint_connector, "_select_ckpt_path", self._defer_selection),
                wrapped(trainer.strategy, "setup_environment", self._open),
            )
            yield

    def _install(self, *changes: contextlib.AbstractContextManager[Any]) -> None:
        for change in changes:
            self._stack.enter_context(change)

    # The job and its folder.

    def _open(self, set_up_environment: Callable[[], None]) -> None:
        trainer, connector = self._trainer, self._trainer._checkpoint_connector
        set_up_environment()
        if reason := trainer_job.why_unsupported(trainer.world_size):
            trainer_job.decline(NAME, reason)
            path = self._select()
            self._install(wrapped(connector, "resume_start", lambda stock, _, **more: stock(path, **more)))
            return
        is_drilled, is_brief = type(observer.current) is not observer.Observer, open_job() is None
        loggers.keep_places(trainer)
        trainer.strategy.barrier()  # No rank looks for a free version once rank 0 has made its folder.
        if not is_drilled:
            _ = [getattr(logger, "experiment", None) for logger in trainer.loggers]
        training = self._training = self._stack.enter_context(
            trainer_job.training(NAME, _output_folder(trainer), trainer.strategy.root_device)
        )
        self._place_checkpoints(is_drilled)
        training.job.keep_keys(launch_values.set_training(True))
        self._stack.callback(launch_values.stop_choosing)
        if is_brief:  # With the job, its state goes.
            training.job.on_close(lambda: launch_values.set_training(False))
        self._epochs = Epochs(trainer, training.job)
        self._install(
            self._epochs.installed(),
            replaced(
                trainer._signal_connector, "_sigterm_notifier_fn", lambda *_: training.job.request_stop()
            ),
            wrapped(connector, "_restore_modules_and_callbacks", self._resume),
            wrapped(connector, "restore_training_state", self._unless_alone),
            wrapped(trainer, "_run_sanity_check", self._unless_alone),
            replaced(trainer.fit_loop, "run", self._run),
        )
        if hasattr(plugin := trainer.strategy.checkpoint_io, "_asynchronous"):
            self._install(replaced(plugin, "_asynchronous", False))  # A save under way dies with its worker.

    def _place_checkpoints(self, is_drilled: bool) -> None:
        trainer, output = self._trainer, self._training.output
        if is_drilled:
            trainer._default_root_dir = str(output)
            loggers.redirect(trainer, output)
        for index, keeper in enumerate(fit_checkpoints.model_checkpoints(trainer)):
            if is_drilled:
                keeper.dirpath = str(output / f"checkpoints-{index}")
                keeper._fs = part(trainer, "callbacks.model_checkpoint:get_filesystem")(keeper.dirpath)
            elif keeper.dirpath is not None:  # The script may name it by the clock.
                keeper.dirpath = launch_values.first_choice(f"dirpath/{index}", keeper.dirpath.__str__)

    # Lightning's own resume.

    def _defer_selection(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        """Put off resolving `ckpt_path` until the job is open, which may export a newer "last" checkpoint."""
        self._select = lambda: stock(*args, **kwargs)
        self._wants_last = "last" in (*args, kwargs.get("ckpt_path"))

    def _resume(self, stock: Callable[..., None], _: None, *args: Any) -> None:
        """Run Lightning's resume. After a fault, that is from the first worker's checkpoint, if unchanged."""
        training = self._training
        if training.must_resume:
            chosen: str | None = str(training.must_resume)
        else:
            chosen, self._lacks_checkpoint = json.loads(training.job.from_rank_0(self._choose) or "")
        self._unless_alone(lambda: stock(chosen, *args))
        self._places = export.places_in(self._trainer._checkpoint_connector._loaded_checkpoint)

    def _go_on_in_epoch(self) -> None:
        """Lightning would take the rest of an epoch from the loader's start. Our checkpoints know better."""
        job, fit_loop, places = self._training.job, self._trainer.fit_loop, self._places
        if is_same_size := len(places) == job.world_size:
            position, drawn = places[job.rank]
            generators.restore(msgspec.msgpack.decode(drawn))
        if not places:
            return
        if not fit_loop.restarted_mid_epoch or fit_loop.epoch_loop.batch_progress.is_last_batch:
            self._epochs.loops.place = state.DataProgress()  # The pass that it began drew other numbers.
            return
        position = position if is_same_size else for_another_world_size([cursor for cursor, _ in places])
        if position and (cursor := Cursor.decode(position)).epoch == self._trainer.current_epoch:
            self._epochs.loops.place = state.DataProgress(position, taken=cursor.taken)

    def _choose(self) -> str:
        """As JSON: the checkpoint to resume, and whether the first worker's has since been overwritten."""

        def stamped(path: Any) -> list[Any]:
            is_here = fit_checkpoints.is_local(path) and Path(path).exists()
            return [path and str(path), Path(path).stat().st_mtime_ns if is_here else None]

        def select() -> Any:
            path, training = self._select(), self._training
            if training.job.is_drilled:  # A drill goes on from the job's own state.
                return None if path and Path(path).is_relative_to(training.output) else path
            is_rescued = fit_checkpoints.resume_rescued(
                self._trainer, training, path, wants_last=self._wants_last
            )
            return None if is_rescued else path

        first = launch_values.first_choice("ckpt_path", lambda: stamped(select()))
        return json.dumps([first[0], False] if stamped(first[0]) == first else [None, True])

    def _unless_alone(self, work: Callable[[], None]) -> None:
        """Run set-up work that a replacement skips, and note the attributes that it changes."""
        job = self._training.job
        if not job.is_alone:
            with job.unlogged(), followed_objects.noting_changes(self._trainer, self._changed):
                work()

    # Training.

    def _run(self) -> None:
        fit_loop, job = self._trainer.fit_loop, self._training.job
        fit_loop.setup_data()
        if fit_loop.skip and not (job.is_heir and fit_loop._combined_loader and fit_loop.max_batches):
            return
        fit_loop.reset()
        fit_loop.on_run_start()
        self._go_on_in_epoch()
        last = self._take_state()
        self._epochs.on_start.append(self._require_state)
        try:
            self._epochs.run()
        except SystemExit as ending:
            if ending.code == RESUME_ME and job.has_ended:
                last.on_stop()
            raise

    def _require_state(self) -> None:
        if self._lacks_checkpoint and not self._epochs.loops.was_loaded:
            raise RecoveryError(
                "every copy of the state in memory is lost, and the checkpoint that this run began from has "
                "been replaced. Start the script again to resume from the newest."
            )
        self._lacks_checkpoint = False

    def _take_state(self) -> fit_checkpoints.LastCheckpoint:
        trainer, job, loops = self._trainer, self._training.job, self._epochs.loops
        optimizers = {f"optimizer_{i}": optimizer for i, optimizer in enumerate(trainer.optimizers)}
        schedulers = {f"scheduler_{i}": c.scheduler for i, c in enumerate(trainer.lr_scheduler_configs)}
        files = fit_checkpoints.KnownCheckpoints(trainer, self._training)
        self._install(files.installed())
        protected = {
            export.MODEL: trainer.lightning_module,
            **optimizers,
            **schedulers,
            export.LOOPS: loops,
            "lightning_logged": state.LoggedValues(trainer),
            "lightning_files": files.paths,
            **self._csv_rows(),
        }
        stated, callbacks, others = self._stated()
        if trainer.scaler is not None:
            protected[export.SCALER] = trainer.scaler
            others[type(trainer.precision_plugin).__qualname__] = export.SCALER
        followed = followed_objects.followed(trainer)
        job.ignore("trainer._run_sanity_check", *followed_objects.left_alone(followed))
        known = [
            trainer.model,
            trainer.strategy,
            trainer.precision_plugin,
            *trainer.strategy._lightning_optimizers,
        ]
        known += [*loops.all(), trainer.validate_loop, trainer.test_loop, trainer.predict_loop]
        known += [*trainer.callbacks, *trainer.loggers, trainer.profiler]
        job.take_state(protected, followed | {_STATED: stated}, known)
        job.record_always(self._changed)
        return fit_checkpoints.LastCheckpoint(
            trainer,
            self._training,
            optimizers=list(optimizers),
            schedulers=list(schedulers),
            callbacks=callbacks,
            others=others,
        )

    def _csv_rows(self) -> dict[str, loggers.CsvRows]:
        trainer, found = self._trainer, {}
        is_kept = (
            trainer.is_global_zero and not self._training.job.is_drilled
        )  # Its starts each begin a file.
        for index, logger in enumerate(trainer.loggers if is_kept else ()):
            if isinstance(logger, part(trainer, "loggers:CSVLogger")):
                rows = found[f"lightning_csv_{index}"] = loggers.CsvRows(logger)
                self._install(wrapped(logger.experiment, "save", rows.save))
                self._epochs.on_restore.append(rows.settle)
        return found

    def _stated(self) -> tuple[SimpleNamespace, dict[str, str], dict[str, str]]:
        """Wrap the callbacks and the datamodule that have a `state_dict`, for the job to follow.

        They are followed and not protected, so that a state which cannot be stored does not stop the script.
        Also returns the job's name for each, by its key in a checkpoint: the callbacks', then the others'.
        """
        trainer, objects, callbacks, others = self._trainer, {}, {}, {}
        kinds = {
            "Timer": state.TimerState,
            "ModelCheckpoint": state.SavedState,
            "Callback": state.ReloadedState,
        }
        for index, callback in enumerate(trainer.callbacks):
            if overrides(callback, part(trainer, ":Callback"), "state_dict"):
                kind = next(
                    k for n, k in kinds.items() if isinstance(callback, part(trainer, f"callbacks:{n}"))
                )
                if self._training.job.is_drilled and kind is not state.ReloadedState:
                    continue  # Paths and times differ between trials, and a drill exports nothing.
                objects[f"callback_{index}"] = kind(callback)
                callbacks[callback.state_key] = f"{_STATED}_callback_{index}"
        if (data := trainer.datamodule) and overrides(
            data, part(trainer, ":LightningDataModule"), "state_dict"
        ):
            objects["datamodule"], others[type(data).__qualname__] = (
                state.SavedState(data),
                f"{_STATED}_datamodule",
            )
        return SimpleNamespace(**objects), callbacks, others


def _output_folder(trainer: Any) -> Path:
    """Where the job's folder goes: the first local one of the log version, the root and the `dirpath`s."""
    logger, root, versions = trainer.logger, trainer.default_root_dir, []
    if logger in loggers.writing_folders(trainer):
        versions.append(logger.log_dir)
    elif logger is not None and logger.version is not None:
        version = logger.version if isinstance(logger.version, str) else f"version_{logger.version}"
        versions.append(f"{logger.save_dir or root}/{logger.name}/{version}")
    named = [root] * (Path(root).absolute() != Path.cwd())
    folders = [
        *versions,
        *named,
        *(keeper.dirpath for keeper in fit_checkpoints.model_checkpoints(trainer)),
        Path.cwd(),
    ]
    return Path(next(filter(fit_checkpoints.is_local, folders)))
