"""The real backends for one group: which of them takes an operation, and cutting them off.

The manager knows gloo and NCCL only through `Communicator`.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

from endospore.pytorch.comm import nccl
from endospore.pytorch.comm.connection import Connection
from endospore.pytorch.comm.spec import Collective, GroupSpec

_SETTLE_TIMEOUT_S = 2.0
# An aborted kernel passes its garbage on. By then the peers should have heard of the fault, and mask it.
_ABORT_DELAY_S = 0.1
_MESH_REQUESTS = "gloo/requests"
_LEAST_POLL_S, _MOST_POLLS_A_SECOND = 0.1, 1000  # Of one rank, and of all together.


class IssuedCounts(NamedTuple):
    """What a rank has really issued on a communicator, since the `generation` in which that was made."""

    name: str
    generation: int
    size: int
    collectives: int
    unreceived: int  # Sends less receives.


class Communicator:
    """Connects NCCL when it is first used.

    Args:
        open_store: Gives a new client of the job's store.
        timeout: For the peers to arrive.
        lazy: Connect gloo's mesh of all members only when one of them needs it, and not at once. The others
            join through `answer_mesh_requests`.
    """

    def __init__(
        self,
        open_store: Callable[[], dist.Store],
        generation: int,
        spec: GroupSpec,
        timeout: timedelta,
        *,
        lazy: bool,
    ) -> None:
        self.spec, self.generation = spec, generation
        self._open_store, self._timeout, self._is_lazy = open_store, timeout, lazy
        self._prefix = f"generation/{generation}/{spec.name}"
        self._uses_nccl, self._wants_mesh = f"nccl/used/{spec.name}", f"{self._prefix}/wants-mesh"
        self._connections: dict[str, Connection] = {}
        self._collectives = self._unreceived = self._requests_seen = 0
        self._is_paused = self._has_raised = False
        self._lock = threading.RLock()
        if not lazy:
            self._connection(None)

    @property
    def traffic(self) -> IssuedCounts:
        return IssuedCounts(
            self.spec.name, self.generation, self.spec.size, self._collectives, self._unreceived
        )

    @property
    def is_sound(self) -> bool:
        """Whether every handshake that it began has succeeded, and every operation was taken."""
        return not self._has_raised and all(connection.backend is not None for connection in self._all())

    @property
    def lacks_mesh(self) -> bool:
        return "gloo" not in self._connections

    @property
    def is_awaited(self) -> bool:
        """Whether an operation waits for a handshake."""
        return any(connection.is_awaited for connection in self._all())

    @property
    def is_starting_nccl(self) -> bool:
        """Whether that is NCCL's, with every peer there. Among many ranks it takes longer than a step."""
        return any(c.device and c.is_awaited and c.peers_arrived for c in self._all())

    @property
    def has_failed(self) -> bool:
        """Whether an operation on the device has failed or timed out."""
        backends = [connection.backend for connection in self._all() if connection.device]
        return any(backend is not None and nccl.has_failed(backend) for backend in backends)

    def await_handshake(self) -> None:
        """Return once all that has begun to connect is connected, or never will be."""
        for connection in self._all():
            connection.await_handshake()

    def issue(self, collective: Collective) -> dist.Work:
        """Start an operation, once connected. Raises `ConnectionError` if it is paused or cut."""
        spec, peer = self.spec, collective.peer
        device = collective.cuda_device if collective.uses_nccl else None
        if peer is not None and not 0 <= peer < spec.size:
            raise ValueError(f"cannot {collective.name} with rank {peer} of a group of {spec.size}")
        pair, operation = [], collective.issue
        # As in torch, NCCL holds up only these two ranks. On the CPU, a script may receive from any source.
        if peer is not None and (device or (self._is_lazy and not collective.from_script)):
            pair = sorted({spec.rank, peer})
            operation = _addressed(collective, pair.index(peer))

        def issue(group: dist.ProcessGroup) -> dist.Work:
            try:
                return operation(group)
            except RuntimeError as error:
                nccl.close_group_left_open(group, collective, error)
                raise

        with self._lock:
            connection = self._connection(device, pair)
            for part in collective.parts or [collective]:
                if part.pairwise:
                    self._unreceived += 1 if part.name == "send" else -1
                else:
                    self._collectives += 1
        try:
            return connection.issue(issue)
        except BaseException:
            self._has_raised = True  # The backend may or may not have counted it.
            raise

    def reconnect(self, store: dist.Store, device: torch.device) -> None:
        """Start NCCL and wait for it, if an earlier generation used it in this group."""
        if store.check([self._uses_nccl]):
            self._connection(device).await_handshake()

    def answer_mesh_request(self, store: dist.Store, requests: int) -> None:
        """Join gloo's mesh if a member has asked for it. The job's ranks have made so many `requests`."""
        if self.lacks_mesh and requests != self._requests_seen:
            if store.check([self._wants_mesh]):
                self._connection(None, is_answer=True)
            self._requests_seen = requests

    def pause(self) -> None:
        """Take no more operations, and begin no handshake."""
        with self._lock:
            self._is_paused = True

    def resume(self, timeout: timedelta) -> None:
        self.set_timeout(timeout)
        self._is_paused = False

    def set_timeout(self, timeout: timedelta) -> None:
        self.spec = replace(self.spec, timeout=timeout)
        for connection in self._all():
            connection.set_timeout(timeout)

    def shut_down(self) -> None:
        """Let NCCL finish what is queued and free its memory. `cut` can interrupt this."""
        for connection in self._all():
            connection.shut_down()

    @staticmethod
    def cut(communicators: Sequence[Communicator]) -> None:
        """Fail whatever is in flight, and take no more data from any peer."""
        for communicator in communicators:
            communicator.pause()
        left = [c for communicator in communicators for c in communicator._all() if c.cut()]
        # Each abort may wait for a kernel that only another one ends, so all run at once.
        aborts = [threading.Thread(target=c.abort, name="endospore-abort", daemon=True) for c in left]
        if aborts:
            time.sleep(_ABORT_DELAY_S)
        for abort in aborts:
            abort.start()
        for abort in aborts:
            abort.join(communicators[0]._timeout.total_seconds())

    def destroy(self) -> None:
        """Free a communicator that was cut or shut down. This can block until the timeout."""
        for connection in self._all():
            connection.destroy()

    def _all(self) -> list[Connection]:
        return list(self._connections.values())

    def _connection(
        self, device: torch.device | None, pair: Sequence[int] = (), *, is_answer: bool = False
    ) -> Connection:
        """That of NCCL on a device or of gloo, among a pair of the members or all of them."""
        key = "-".join(["nccl" if device else "gloo", *map(str, pair)])

        def open_store() -> dist.Store:
            store = self._open_store()
            if key == "nccl":
                store.set(self._uses_nccl, "")
            elif key == "gloo" and self._is_lazy and not is_answer:
                store.set(self._wants_mesh, "")
                store.add(_MESH_REQUESTS, 1)
            return store

        with self._lock:
            if self._is_paused:
                raise ConnectionError("the group is not connected: a peer is missing")
            if key not in self._connections:
                spec = self.spec
                if pair:
                    ranks = tuple(map(spec.global_rank, pair))
                    spec = replace(spec, rank=pair.index(spec.rank), size=len(pair), ranks=ranks)
                prefix = f"{self._prefix}/{key}"
                self._connections[key] = Connection(open_store, prefix, spec, self._timeout, device)
            return self._connections[key]


def answer_mesh_requests(
    open_store: Callable[[], dist.Store],
    communicators: Callable[[], Iterable[Communicator]],
    world_size: int,
    ended: threading.Event,
) -> None:
    """Until the generation has `ended`, join each mesh that a peer asks for.

    gloo's handshake needs every member, and a send or an asynchronous collective must not wait until the
    others' scripts come to that group.
    """
    with contextlib.suppress(RuntimeError):  # The store is gone, which a collective will meet too.
        store = open_store()
        while not ended.wait(max(_LEAST_POLL_S, world_size / _MOST_POLLS_A_SECOND)):
            requests = store.add(_MESH_REQUESTS, 0)
            for communicator in communicators():
                with contextlib.suppress(ConnectionError):  # The script has just destroyed this group.
                    communicator.answer_mesh_request(store, requests)


def _addressed(collective: Collective, peer: int) -> Callable[[dist.ProcessGroup], dist.Work]:
    """The same send or receive, for a pair of ranks that is a group of its own."""
    tensors, _, tag = collective.arguments
    return lambda group: getattr(group, collective.name)(tensors, peer, tag)


def is_connection_error(error: Exception) -> bool:
    """gloo raises plain `RuntimeError`s, and only a source path in the text marks its transport's."""
    is_marked = "gloo/transport" in str(error) or nccl.is_connection_error(error)
    return is_marked or isinstance(error, ConnectionError | dist.DistError)


def await_quiet(helpers: Iterable[threading.Thread]) -> None:
    """Return once no abandoned operation can still write into a tensor.

    A gloo operation that is cut in mid-message may never finish. With its sockets closed it gets no
    more data, though, so it is harmless from the moment that all of gloo's threads sleep.
    """
    helper_ids = {str(thread.native_id) for thread in helpers}
    deadline, quiet_looks = time.monotonic() + _SETTLE_TIMEOUT_S, 0
    while quiet_looks < 2 and time.monotonic() < deadline:
        time.sleep(0.001)
        quiet_looks = 0 if _any_running(helper_ids) else quiet_looks + 1


def _any_running(helper_ids: set[str]) -> bool:
    me = str(threading.get_native_id())  # A thread inherits the name of the one that started it.
    for task in Path("/proc/self/task").glob("*"):
        with contextlib.suppress(OSError):
            name, _, rest = (task / "stat").read_text().rpartition(") ")
            if rest[:1] in ("R", "D") and task.name != me and ("gloo" in name or task.name in helper_ids):
                return True
    return False
