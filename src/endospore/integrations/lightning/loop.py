"""Running Lightning's own epochs and batches as a job's loops.

A step is the batches up to an update, or up to a validation if that comes first. It ends before
`on_train_batch_end`, so that logging and saving see only steps that have committed.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from endospore.integrations.lightning.fetcher import Fetcher, FetchReached
from endospore.integrations.lightning.library import part, replaced, wrapped
from endospore.integrations.lightning.state import Loops
from endospore.integrations.trainer_loop import TrainerLoop
from endospore.recovery.attached import AttachedJob
from endospore.recovery.runtime.driver import LoopOptions


class Epochs:
    """Replaces Lightning's epoch and batch loops with ones that run as a job's epochs and steps.

    Attributes:
        on_start: Called as each epoch begins.
        on_restore: Called once the state is in place after a recovery, before any of the script's code.
    """

    def __init__(self, trainer: Any, job: AttachedJob) -> None:
        self.loops, self.on_restore = Loops(trainer), list[Callable[[], None]]()
        self._trainer, self._job, self._loop = trainer, job, TrainerLoop(job)
        self._fit_loop, self._epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._fetcher = Fetcher(trainer, job, self._loop, self.loops)
        self.on_start: list[Callable[[], None]] = []
        self._forward: Any = None

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        epoch_loop, fetcher = self._epoch_loop, self._fetcher
        with contextlib.ExitStack() as stack:
            stack.callback(fetcher.close)
            for change in (
                replaced(part(self._trainer, "loops.fit_loop"), "_select_data_fetcher", lambda *_: fetcher),
                wrapped(self._fit_loop, "setup_data", lambda stock: fetcher.set_up(self._fit_loop, stock)),
                wrapped(epoch_loop.val_loop, "setup_data", lambda s: fetcher.set_up(epoch_loop.val_loop, s)),
                replaced(epoch_loop, "run", self._run_epoch),
                replaced(epoch_loop, "_broadcast_sigterm_tensor", lambda: None),  # The job has the signal.
                wrapped(epoch_loop.automatic_optimization, "_training_step", self._training_step),
                wrapped(epoch_loop.automatic_optimization, "run", self._optimize),
                wrapped(epoch_loop.manual_optimization, "run", self._optimize_manually),
            ):
                stack.enter_context(change)
            yield

    def run(self) -> None:
        """All epochs, and the hooks at the end of the training."""
        self._forward = self._trainer.lightning_module.forward
        self._job.run(self._run_epochs)

    def _run_epochs(self) -> None:
        fit_loop = self._fit_loop
        self._forget_step()
        try:
            for _ in self._loop.epochs(until=lambda: self.loops.place.ends_fit or fit_loop.done):
                for function in self.on_start:
                    function()
                self._after_restore()
                try:
                    fit_loop.on_advance_start()
                    fit_loop.advance()
                    fit_loop.on_advance_end()
                except StopIteration:
                    self.loops.place.ends_fit = True
                fit_loop.on_iteration_done()
        finally:
            self._fetcher.close()
        self._after_restore()
        fit_loop._restarting = False
        fit_loop.on_run_end()

    def _run_epoch(self, fetcher: Fetcher) -> None:
        epoch_loop = self._epoch_loop
        epoch_loop.reset()
        with replaced(fetcher, "is_in_epoch", True):
            epoch_loop.on_run_start(fetcher)
        if epoch_loop.restarting and not (self._job.is_catching_up or epoch_loop.done):
            with contextlib.suppress(FetchReached):  # A resume may have a validation to finish or pass over.
                epoch_loop.advance(fetcher)
                epoch_loop.on_advance_end(fetcher)
                epoch_loop.on_iteration_done()
        options = LoopOptions(
            start=fetcher.start_of_epoch(),
            until=self._has_no_more_steps,
            source=fetcher.source,
            closures=True,
            defers_stop=True,  # Lightning's resume would leave out `on_train_epoch_end`.
        )
        self._loop.run_epoch(fetcher.loader, self._run_steps, options)
        if not self.loops.place.start:  # Lightning goes on with a pass that it has not touched.
            fetcher.close()

    def _has_no_more_steps(self) -> bool:
        self._fetcher.count_anew()
        return self._is_epoch_over()

    def _is_epoch_over(self) -> bool:
        return self.loops.place.ends_epoch or bool(self._epoch_loop.done)

    def _run_steps(self) -> None:
        loop, epoch_loop = self._loop, self._epoch_loop
        self._after_restore()
        while batches := loop.next_batches():
            while batches:
                self._run_batch(batches[0])
                batches = loop.more_batches() if loop.is_in_step and not self._is_epoch_over() else []
        if not self._is_epoch_over() and (skipped := self._fetcher.uncounted()):  # The last ones were bad.
            epoch_loop.batch_progress.increment_by(skipped, is_last_batch=True)
            epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=False)
            epoch_loop.on_advance_end(self._fetcher)

    def _run_batch(self, batch: Any) -> None:
        epoch_loop, fetcher = self._epoch_loop, self._fetcher
        fetcher.hand_over(batch)
        epoch_loop._restarting = False  # What a resume does before its first batch is done.
        try:
            epoch_loop.advance(fetcher)
            if self._loop.is_in_step and epoch_loop._should_check_val_fx(fetcher):
                self._loop.end_step()
            epoch_loop.on_advance_end(fetcher)
        except StopIteration:
            self.loops.place.ends_epoch = True
        epoch_loop.on_iteration_done()

    def _training_step(self, stock: Callable[..., Any], *args: Any) -> Any:
        result = stock(*args)
        if result.loss is not None:
            self._report(result.loss * self._trainer.accumulate_grad_batches)
        return result

    def _optimize(self, stock: Callable[..., Any], *args: Any) -> Any:
        output = stock(*args)
        if not self._epoch_loop._should_accumulate():
            self._loop.end_step()
        return output

    def _optimize_manually(self, stock: Callable[..., Any], *args: Any) -> Any:
        output = stock(*args)
        if "loss" in output:
            self._report(output["loss"])
        self._loop.end_step()
        return output

    def _report(self, loss: Any) -> None:
        """Report the loss, with NaN as 0: a fully masked batch has a NaN loss and yet sound gradients."""
        self._loop.report(loss=loss.float().mean().nan_to_num(0.0, 0.0, 0.0))

    # After a fault.

    def _after_restore(self) -> None:
        if not self.loops.was_loaded:
            return
        self._forget_step()
        self._fetcher.rebuild(self._fit_loop, "_last_train_dl_reload_epoch")
        self._fetcher.rebuild(self._epoch_loop.val_loop, "_last_val_dl_reload_epoch")
        if not self._job.is_catching_up:
            self.loops.was_loaded = False
            for function in self.on_restore:
                function()

    def _forget_step(self) -> None:
        """Undo what Lightning sets around a hook or a forward pass, and does not put back after an error."""
        trainer, module = self._trainer, self._trainer.lightning_module
        trainer.training = True
        module._current_fx_name, module._param_requires_grad_state = None, {}
        if module.forward != self._forward:
            module.forward = self._forward
        if isinstance(trainer.model, DistributedDataParallel):
            trainer.model.require_backward_grad_sync = True
        if bar := trainer.progress_bar_callback:
            bar.reset_dataloader_idx_tracker()
