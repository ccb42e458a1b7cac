"""`Step`: one optimizer update, as a transaction over all ranks."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self, SupportsFloat

from endospore.errors import UsageError
from endospore.recovery import observer

if TYPE_CHECKING:
    from endospore.recovery.runtime.data_position import Taken
    from endospore.recovery.runtime.transaction import Transaction


class Step:
    """One optimizer update. `Job.steps` makes these; do the step's work inside `with step:`.

    No rank updates before all have their gradients. After a fault the block is discarded, the state is put
    back at the head of the loop, and the step comes again under the same number.

    Attributes:
        number: Counts from 1.
        epoch: Counts from 0.
        batches: The step's `accumulate` batches, or fewer at the end of an epoch.
        replayed: The step runs again after a rollback, and this rank had already committed it and run the
            code after its block to the end. Use it to guard side effects.
    """

    number: int
    epoch: int
    batches: list[Any]
    replayed: bool

    def __init__(
        self,
        transaction: Transaction,
        taken: Taken,
        accumulate: int,
        loader: object,
        replayed: bool,
        ends_epoch: Callable[[], bool],
    ) -> None:
        self.number, self.epoch, self.batches = transaction.number, taken.epoch, taken.batches
        self._committed, self.replayed = False, replayed
        self._transaction, self._accumulate = transaction, accumulate
        self._loader, self._ends_epoch = loader, ends_epoch

    @property
    def batch(self) -> Any:
        """The step's only batch."""
        if self._accumulate > 1:
            raise UsageError(
                f"with accumulate={self._accumulate} a step has several batches. Use `step.batches`."
            )
        return self.batches[0]

    @property
    def committed(self) -> bool:
        """After the block, whether the step counted. A later rollback can still undo it.

        This waits for a GPU only if a collective, a second update or a reported loss came after the update.
        """
        self._committed = self._committed and self._transaction.confirm()
        return self._committed

    @cached_property
    def ends_epoch(self) -> bool:
        """Whether this is an epoch's last step. Unless the loader's length tells, this loads a batch."""
        return self._ends_epoch()

    def report(self, **metrics: SupportsFloat) -> None:
        """Log numbers, averaged over repeated reports and over ranks. This does not wait for the device.

        A `loss` or `grad_norm` that is not finite makes the step bad. Report them before the update.
        """
        self._transaction.report(metrics)

    def __enter__(self) -> Self:
        observer.current.entering(self, self._loader)
        self._transaction.begin()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> bool:
        try:
            if error is None:
                observer.current.leaving(self)
        except Exception as raised:
            error = raised
        self._committed = self._transaction.end(error)
        observer.current.ended(self)
        return self._transaction.absorbed

    def __repr__(self) -> str:
        return f"<Step {self.number}, epoch {self.epoch}{', committed' * self._committed}>"
