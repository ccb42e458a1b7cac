"""A process's communicators from one generation to the next: which are made, kept and cut."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Collection, Sequence

import torch
import torch.distributed as dist

from endospore.pytorch.comm.communicator import Communicator, IssuedCounts, answer_mesh_requests
from endospore.pytorch.comm.spec import GroupSpec

CLEANUP_TIMEOUT_S = 5.0


class CommunicatorPool:
    """Has a communicator for each group while a generation stands. Any thread may call it.

    When a generation fails, those with unfinished work are cut. The others are *idle*: they take no
    operation until `connect` keeps or cuts them. Cuts run on threads, in the order they were asked for.
    """

    def __init__(self, open_store: Callable[[], dist.Store], world: GroupSpec) -> None:
        self._open_store, self._world = open_store, world
        self._groups = {world.name: world}
        self._generation: int | None = None
        self._current: dict[str, Communicator] = {}
        self._idle: dict[str, Communicator] = {}
        self._ended, self._quiet = threading.Event(), threading.Event()
        self._quiet.set()
        self._threads: list[threading.Thread] = []
        self._lock = threading.RLock()

    def get(self, name: str) -> Communicator | None:
        """A group's communicator, unless the generation has failed."""
        return self._current.get(name)

    def all(self) -> list[Communicator]:
        return list(self._current.values())

    # Groups.

    def add(self, spec: GroupSpec) -> None:
        with self._lock:
            self._groups[spec.name] = spec
            if self._generation is not None:
                self._current.pop(f"{spec.name}/left", None)
                self._current[spec.name] = self._new(spec, self._generation)

    def remove(self, spec: GroupSpec, finish: Callable[[], None]) -> None:
        """Forget a group. A thread calls `finish`, which waits for its operations, and then frees it."""
        with self._lock:
            if spec.name == self._world.name or not self._groups.pop(spec.name, None):
                return
            if communicator := self._current.get(spec.name):
                arguments = communicator, finish
                threading.Thread(
                    target=self._free, args=arguments, name="endospore-free", daemon=True
                ).start()
            else:
                self._discard(lambda idle: idle.spec.name == spec.name)

    def set_timeout(self, spec: GroupSpec) -> None:
        with self._lock:
            self._groups[spec.name] = spec
            if communicator := self._current.get(spec.name):
                communicator.set_timeout(spec.timeout)

    # Generations.

    def connect(self, generation: int, keep: Collection[str]) -> bool:
        """Go on with the idle communicators in `keep`, and new ones. Returns False if one of those is gone.

        Call `settle` before, and again before NCCL is used: an abort may wait for any kernel of the device.
        """
        with self._lock:
            kept = {
                name: self._idle.pop(name) for name in self._idle.keys() & self._groups.keys() & set(keep)
            }
            if unwanted := list(self._idle.values()):
                self._idle = {}
                self._cut(lambda: unwanted, lambda: None)
            self._generation, self._ended = generation, threading.Event()
            for name, communicator in kept.items():
                communicator.resume(self._groups[name].timeout)
            self._current = {
                name: kept.get(name) or self._new(spec, generation) for name, spec in self._groups.items()
            }
            if self._world.backend == "nccl":
                arguments = self.all(), torch.device("cuda", torch.cuda.current_device())
                threading.Thread(
                    target=self._reconnect, args=arguments, name="endospore-reconnect", daemon=True
                ).start()
                if self._world.size > 1:
                    ended, size = self._ended, self._world.size
                    self._start(
                        "meshes", lambda: answer_mesh_requests(self._open_store, self.all, size, ended)
                    )
        return len(kept) == len(keep)

    def pause(self) -> list[Communicator]:
        """End the generation: no communicator takes another operation. Returns them, for `retire`."""
        with self._lock:
            communicators, self._current, self._generation = self.all(), {}, None
            self._ended.set()
        for communicator in communicators:
            communicator.pause()
        return communicators

    def retire(
        self,
        communicators: Sequence[Communicator],
        find_busy: Callable[[], Collection[str]],
        after_cut: Callable[[], None],
    ) -> None:
        """On a thread, cut those of the groups that `find_busy` names, and all others that are not idle."""

        def choose() -> list[Communicator]:
            busy, unwanted = find_busy(), []
            with self._lock:
                for communicator in communicators:
                    name = communicator.spec.name
                    if name in self._groups and name not in busy and communicator.is_sound:
                        self._idle[name] = communicator
                    else:
                        unwanted.append(communicator)
            return unwanted

        self._cut(choose, after_cut)

    def discard(self, lost: Collection[int]) -> None:
        """Cut the idle communicators that have one of these ranks."""
        self._discard(lambda idle: idle.spec.has_any(lost))

    def idle(self) -> list[IssuedCounts]:
        """What each idle communicator has carried."""
        if not self.settle():
            return []
        with self._lock:
            return [idle.traffic for idle in self._idle.values() if not idle.has_failed]

    def settle(self) -> bool:
        """Wait for the cuts that have been asked for. Returns False if that timed out."""
        return self._quiet.wait(self._world.timeout.total_seconds())

    def join(self) -> None:
        """Wait a little for what was cut to be freed too."""
        deadline = time.monotonic() + CLEANUP_TIMEOUT_S
        for thread in list(self._threads):
            thread.join(max(0.0, deadline - time.monotonic()))

    def _new(self, spec: GroupSpec, generation: int) -> Communicator:
        world = self._world
        return Communicator(self._open_store, generation, spec, world.timeout, lazy=world.backend == "nccl")

    def _reconnect(self, communicators: Sequence[Communicator], device: torch.device) -> None:
        """Start NCCL in the groups that earlier generations used it in, one after the other.

        That overlaps a recovery's transfer, and a batch of sends may then leave some members out.
        """
        self.settle()
        with contextlib.suppress(ConnectionError, RuntimeError):  # A collective will meet that too.
            store = self._open_store()
            for communicator in communicators:
                communicator.reconnect(store, device)

    def _free(self, communicator: Communicator, finish: Callable[[], None]) -> None:
        """Free a removed group's communicator once its work is done. Until then a fault still cuts it."""
        finish()
        communicator.shut_down()
        with self._lock:
            if self._current.get(name := communicator.spec.name) is not communicator:
                return
            del self._current[name]
            communicator.pause()
            if communicator.lacks_mesh and communicator.spec.size > 2:  # Two of the others may yet ask.
                self._current[f"{name}/left"] = self._new(communicator.spec, communicator.generation)
        communicator.destroy()

    def _discard(self, is_unwanted: Callable[[Communicator], bool]) -> None:
        def choose() -> list[Communicator]:
            with self._lock:
                return [self._idle.pop(name) for name, idle in list(self._idle.items()) if is_unwanted(idle)]

        self._cut(choose, lambda: None)

    def _cut(self, choose: Callable[[], list[Communicator]], after_cut: Callable[[], None]) -> None:
        def run() -> None:
            try:
                earlier.wait(CLEANUP_TIMEOUT_S)
                Communicator.cut(communicators := choose())
            finally:
                try:
                    after_cut()
                finally:
                    quiet.set()
            for communicator in communicators:
                communicator.destroy()

        with self._lock:
            earlier, quiet = self._quiet, threading.Event()
            self._quiet = quiet
            self._start("abandon", run)

    def _start(self, name: str, function: Callable[[], None]) -> None:
        thread = threading.Thread(target=function, name=f"endospore-{name}", daemon=True)
        thread.start()
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
