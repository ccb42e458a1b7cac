"""Reading Lightning's training loaders through a job, so that a recovery can return to any batch."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, Self

from endospore.integrations.lightning.library import part, replaced
from endospore.integrations.lightning.state import DataProgress, Loops
from endospore.integrations.trainer_loop import TrainerLoop
from endospore.pytorch.data.loaders import length
from endospore.pytorch.state import generators
from endospore.recovery.attached import AttachedJob
from endospore.recovery.runtime.cursor import Cursor
from endospore.recovery.runtime.data_position import BatchSource


class FetchReached(BaseException):
    """Lightning has asked for a batch before the job had one for it."""


class Fetcher:
    """Replaces Lightning's data fetcher. It starts each pass when the original would, to keep the RNG order.

    Attributes:
        is_in_epoch: Lightning has told the samplers their epoch.
    """

    def __init__(self, trainer: Any, job: AttachedJob, loop: TrainerLoop, loops: Loops) -> None:
        self.fetched, self.done, self.is_in_epoch = 0, False, False
        self._trainer, self._job, self._loop, self._loops = trainer, job, loop, loops
        self._combined: Any = None
        self._source: BatchSource | None = None
        self._reading = contextlib.ExitStack()
        self._batch: list[Any] = []
        self._is_beginning = self._is_rebuilding = False
        self._made_in: dict[
            int, float
        ] = {}  # By a loop's id, the epoch in which this worker made its loaders.

    # What Lightning calls.

    def setup(self, combined: Any) -> None:
        self.close()
        modes = part(self._trainer, "utilities.combined_loader:_SUPPORTED_MODES")
        combined._iterator = modes[combined._mode]["iterator"](combined.flattened, combined.limits)
        self._combined = combined  # It has a length only once it has an iterator.

    def __iter__(self) -> Self:
        self.close()
        source = self.source  # Every worker must see the samplers before they hear of an epoch.
        if not self._is_rebuilding:
            place = self._loops.place = DataProgress(is_early=not self.is_in_epoch)
            if not self._job.is_catching_up:
                with replaced(self, "_is_beginning", True):
                    place.start = source.begin()
                if length(self._combined) is None:  # Lightning then stays one batch ahead.
                    place.start = source.look_ahead(place.start)[1]
        return self

    def __next__(self) -> tuple[Any, int, int]:
        if not self._batch:
            raise FetchReached
        return self._batch.pop(), 0, 0

    def teardown(self) -> None:
        self.close()
        self._combined.reset()

    # Passes.

    @property
    def loader(self) -> Any:
        first = self._combined.flattened[0]
        return first if self._combined.iterables is first else _CombinedBatches(self._combined)

    @property
    def source(self) -> BatchSource:
        if self._source is None:
            reading = self._loop.reading(self.loader, self._trainer.current_epoch, self._set_epoch)
            self._source = self._reading.enter_context(reading)
        return self._source

    def close(self) -> None:
        self._source = None
        self._reading.close()

    def hand_over(self, batch: Any) -> None:
        """Make this the batch that Lightning fetches next, and count those skipped after a bad step."""
        place, progress = self._loops.place, self._trainer.fit_loop.epoch_loop.batch_progress
        count, skipped = length(self._combined), self.uncounted() - 1
        if skipped:
            progress.increment_by(
                skipped if count is None else min(skipped, count - progress.current.ready - 1)
            )
        place.start, place.taken = b"", place.taken + skipped + 1
        self._batch = [batch]
        self.done = self._loop.look_ahead() if count is None else progress.current.ready + 1 >= count

    def count_anew(self) -> None:
        """If another world size left the place in the epoch, set Lightning's counters for this one."""
        position, progress = self._job.cursor, self._trainer.fit_loop.epoch_loop.batch_progress
        if not (cursor := Cursor.decode(position)).left_by or progress.is_last_batch:
            return
        taken, left_out = self.source.batches_behind(position)
        done, count = taken + left_out, length(self._combined)
        if count is not None and done >= count:  # Lightning ends an epoch only after a batch.
            done, taken = count - 1, cursor.taken - 1 if left_out == count else taken
        progress.current.increment_by(done - progress.current.ready)
        self._loops.place.taken = taken

    def start_of_epoch(self) -> Cursor:
        """Where the epoch's steps begin. A pass that was begun on other data does not count."""
        epoch, start = self._trainer.current_epoch, self._loops.place.start
        if start and self.source.can_go_to(start):
            return Cursor.decode(start)
        if start:
            self._loops.place.taken = 0
        return Cursor(epoch, epoch)

    def uncounted(self) -> int:
        """How many batches the job has taken that Lightning has not counted."""
        return Cursor.decode(self._job.cursor).taken - self._loops.place.taken

    def _set_epoch(self, _: int) -> None:
        """Tell the samplers their epoch, except where stock Lightning's call would come too late.

        That is for a loader with worker processes whose pass began early, since it has drawn its indices by
        then.
        """
        progress, is_early = self._trainer.fit_loop.epoch_progress, self._loops.place.is_early
        loaders: list[Any] = [] if self._is_beginning else self._combined.flattened
        for loader in loaders:
            if not (is_early and getattr(loader, "num_workers", 0) > 0):
                part(self._trainer, "loops.fit_loop:_set_sampler_epoch")(loader, progress.current.processed)

    # Making loaders.

    def set_up(self, loop: Any, stock: Callable[[], None]) -> None:
        """Run a loop's `setup_data`, without its collectives if the other ranks are not running it too."""
        before, strategy = loop._combined_loader, self._trainer.strategy
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._job.unlogged())
            if self._job.is_alone or self._is_rebuilding:
                stack.enter_context(replaced(strategy, "barrier", lambda *_, **__: None))
                stack.enter_context(replaced(strategy, "reduce", lambda value, *_, **__: value))
            stock()
        if loop._combined_loader is not before:
            self._made_in[id(loop)] = self._trainer.current_epoch

    def rebuild(self, loop: Any, attribute: str) -> None:
        """After a restore, make a loop's loaders again as of the epoch in its `attribute`, if ours differ."""
        trainer, epoch = self._trainer, getattr(loop, attribute)
        made_in = self._made_in.get(id(loop))
        if (
            epoch < 0
            or made_in == epoch
            or not (made_in is None or trainer.reload_dataloaders_every_n_epochs)
        ):
            return
        seen = dict(getattr(loop, "_seen_batches_per_dataloader", {}))
        loop._combined_loader = None
        with (
            generators.preserved(),
            replaced(self, "_is_rebuilding", True),
            replaced(trainer.fit_loop.epoch_progress.current, "completed", epoch),
            replaced(trainer.state, "stage", getattr(loop, "_stage", trainer.state.stage)),
        ):
            loop.setup_data()
        getattr(loop, "_seen_batches_per_dataloader", {}).update(seen)


class _CombinedBatches:
    """The batches of several loaders, as Lightning combines them."""

    def __init__(self, combined: Any) -> None:
        self.loaders, self._begin, self._next = combined.flattened, combined.__iter__, combined.__next__

    def __iter__(self) -> Iterator[Any]:
        self._begin()
        return (batch for batch, _, _ in iter(self._next, None))
