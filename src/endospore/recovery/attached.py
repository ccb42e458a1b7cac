"""`AttachedJob`: the job behind another library's trainer, whose script knows nothing of it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from endospore.recovery import observer
from endospore.recovery.config import RecoveryConfig
from endospore.recovery.job import Job
from endospore.recovery.protocol.worker import State

T = TypeVar("T")

_FOLDER_KEY = "attached-folder"


class AttachedJob(Job):
    """Opens when the trainer makes its process group, and gets its folder only when training begins.

    It saves on a stop and as a last breath, and leaves all other saving to the trainer.

    Attributes:
        is_heir: The launcher started this worker after a fault in the training that lies ahead of it.
        has_trained: `use_folder` has been called.
    """

    _is_attached = True

    def __init__(self, backend: str | None, recovery: RecoveryConfig | None = None) -> None:
        super().__init__(None, backend=backend, recovery=recovery)
        self._values = itertools.count()
        self.is_heir, self.has_trained = self.folder is not None, False

    @property
    def is_alone(self) -> bool:
        """Whether this is a replacement on its way to the others, who have this code behind them."""
        return self._session.worker.is_alone

    @property
    def is_catching_up(self) -> bool:
        """Whether the state that is about to be restored makes this code void."""
        return self.is_alone or self._driver.catching_up

    @property
    def is_redoing(self) -> bool:
        """Whether this code may have run before, and left files that a recovery has not taken back."""
        worker = self._session.worker
        return worker.plan.source not in (None, "setup") and worker.next_point.step <= worker.plan.highest + 1

    @property
    def has_ended(self) -> bool:
        return self._session.worker.state is State.ENDED

    @property
    def is_drilled(self) -> bool:
        return self._is_redirected

    @property
    def restores(self) -> int:
        """Changes whenever the state is put back."""
        return self._session.worker.plans

    @property
    def cursor(self) -> bytes:
        """The place in the data after the latest step's batches."""
        return self._boundaries.cursor

    def use_folder(self, named: str) -> str:
        """Return the job's folder. That is the one that rank 0 first named, even in an earlier worker."""
        if self.has_trained:  # A replacement finds its way from here, whatever lay between.
            self._driver.router.log.go_to(f"attached-{next(self._values)}")
        else:
            session, own = self._session, observer.current.folder(named)
            self.has_trained, self._is_redirected = True, own != named
            if self.folder is None:
                if self.rank == 0:
                    session.store.set(_FOLDER_KEY, own or named)
                self.folder = session.store.get(_FOLDER_KEY).decode()
            series = self._take_folder(self.folder, 1)
            assert series is not None
            self._checkpointer.use_folder(self.folder, series, saves=False)
            observer.current.opened(self, self._registry)
        assert self.folder is not None
        return self.folder

    def run(self, function: Callable[[], T]) -> T:
        """The collectives that end a training are logged, for a replacement on its way to a later one."""
        result = super().run(function)
        self._driver.router.log.go_to(f"attached-{next(self._values)}")
        return result

    def take_state(
        self, protected: Mapping[str, Any], followed: Mapping[str, Any], known: Iterable[object]
    ) -> None:
        """Make this the state of the loops to come, in place of an earlier trainer's.

        Args:
            protected: As for `protect`.
            followed: Objects whose attributes are brought back as the script's variables are.
            known: Wrappers and other objects that would be found, and have no state beyond the above.
        """
        self._registry.protected.clear()
        self._registry.protect(protected)
        self._registry.found.follow(followed)
        self._registry.known = list(known)

    def record_always(self, paths: Iterable[str]) -> None:
        """For attributes of followed objects, as "name.attribute", that a replacement sets up otherwise."""
        self._registry.found.record_always(paths)

    def from_rank_0(self, function: Callable[[], str | None]) -> str | None:
        """Return on every rank what `function` returns on rank 0. A replacement gets the earlier result."""
        store, key = self._session.store, f"attached-value-{next(self._values)}"
        if self.rank == 0 and not self.is_alone:
            store.set(key, function() or "")
        self.call(lambda: None)
        return store.get(key).decode() or None

    def keep_keys(self, keys: Mapping[str, bytes]) -> None:
        """Have a new head's store get these keys, which this rank has set in the launcher's."""
        if self._session.job_store:
            self._session.job_store.keep(keys)

    def unlogged(self) -> AbstractContextManager[None]:
        """For code in the set-up that a replacement leaves out."""
        return self._driver.router.unlogged()

    def stand_aside(self) -> None:
        """What follows is no part of a training of ours, and a replacement cannot replay its collectives."""
        self._driver.router.log.go_to(None)

    def forget(self) -> None:
        """Drop what earlier workers have left in memory, so that the training starts over."""
        self._boundaries.forget()

    def on_close(self, function: Callable[[], object]) -> None:
        """Call `function` when the job has ended, and anything that this worker saves is durable."""
        self._closed_last.callback(function)
