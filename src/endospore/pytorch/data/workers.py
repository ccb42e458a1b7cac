"""Steering a `DataLoader`'s iterators, and reading and setting the state of its worker processes.

The script's own loader is used, wherever it is held, so that its workers live and draw as they would without
a job. One hook in the constructor of torch's iterators does that, and leaves alone any loader that is neither
planned for nor watched.
"""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
import os
import queue
import re
import signal
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from typing import Any, NoReturn

import msgspec
from torch.utils.data import DataLoader, IterableDataset, dataloader, get_worker_info
from torch.utils.data._utils import signal_handling

from endospore.pytorch.data import loaders
from endospore.pytorch.data.attributes import Attributes
from endospore.pytorch.patching import patch, require
from endospore.pytorch.state import generators

_POLL_S, _DYING_S = 0.5, 5.0
_MOST_ASKED = 4096  # More index batches than a loader is ever ahead by.
_ANSWER_S = 1800.0  # A worker answers once it has loaded the batches that it was asked for.


@dataclass(kw_only=True)
class Pass:
    """How a loader's next pass is to start, and what is learned of its workers as it goes.

    Attributes:
        states: The generators that each worker starts from, or None for those that it has.
        rounds: Batches are dealt to workers in turn. These are their generators after the latest full rounds,
            each with the number of batches by then.
        seed: Replaces the one that is drawn for new workers.
    """

    indices: loaders.Indices = field(default_factory=loaders.Indices)
    states: list[Any] = field(default_factory=list)
    rounds: deque[tuple[int, list[Any]]] = field(default_factory=lambda: deque(maxlen=1))
    seed: int | None = None


_plans: weakref.WeakKeyDictionary[DataLoader[Any], Pass] = weakref.WeakKeyDictionary()
_asked: weakref.WeakKeyDictionary[DataLoader[Any], deque[Any]] = weakref.WeakKeyDictionary()
_watchers: list[Callable[[DataLoader[Any]], object]] = []


def plan(loader: DataLoader[Any], next_pass: Pass | None) -> None:
    """Say how the next pass over a stock loader starts, or take that back."""
    _install()
    if next_pass is None:
        _plans.pop(loader, None)
        return
    if loader.persistent_workers and not hasattr(loader._iterator, "_endospore"):
        loader._iterator = None  # Its workers were started before the hook, and cannot be asked.
    if next_pass.indices.streamed or (next_pass.indices.rest is not None and _is_begun_early(loader)):
        loader._iterator = None  # It has the whole dataset, or the loader's own indices.
        if _is_begun_early(loader):
            vars(loader)["_initial_iter_for_state_dict"] = False
    _plans[loader] = next_pass


def _is_begun_early(loader: DataLoader[Any]) -> bool:
    """Whether a `StatefulDataLoader` has made its next pass's iterator already, to tell its state."""
    return bool(vars(loader).get("_initial_iter_for_state_dict"))


def take_indices(loader: DataLoader[Any], count: int) -> list[Any] | None:
    """The indices of the next `count` batches that the loader's pass has given, or None if they are lost."""
    asked = _asked.get(loader)
    if asked is None or len(asked) == _MOST_ASKED:
        return None
    return [asked.popleft() for _ in range(min(count, len(asked)))]


@contextlib.contextmanager
def watching(on_start: Callable[[DataLoader[Any]], object]) -> Iterator[None]:
    """Hear of each loader that makes an iterator. Its workers then outlast a signal to stop the job.

    A worker's death is raised by the next fetch, and not from a signal handler in whatever code is running.
    """
    _install()
    _watchers.append(on_start)
    try:
        with patch(signal_handling, "_error_if_any_worker_fails", lambda original: None):
            yield
    finally:
        _watchers.remove(on_start)


def is_death(error: BaseException) -> bool:
    """Whether an error says that a loader's worker process is gone."""
    said = r"DataLoader worker \(pid.*\) (exited unexpectedly|is killed by signal)"
    return isinstance(error, RuntimeError) and re.match(said, str(error)) is not None


def _death_of(pid: int | None) -> RuntimeError:
    return RuntimeError(f"DataLoader worker (pid {pid}) exited unexpectedly")


# Persistent workers.


def activity(loader: DataLoader[Any]) -> tuple[int, bool] | None:
    """Changes when a loader's persistent workers begin a pass, and when they end one. None if it has none."""
    iterator: Any = loader._iterator
    if not (loader.persistent_workers and hasattr(iterator, "_endospore")) or iterator._shutdown:
        return None
    if iterator._endospore[0] is not iterator._workers_status:  # Each pass makes that anew.
        iterator._endospore = iterator._workers_status, time.monotonic_ns()
    return iterator._endospore[1], iterator._rcvd_idx >= iterator._send_idx


def read_states(loader: DataLoader[Any]) -> tuple[int, list[bytes]]:
    """The seed of the persistent workers, and their states once they have done what they were asked for."""
    iterator: Any = loader._iterator
    deadline = time.monotonic() + _ANSWER_S
    with contextlib.ExitStack() as stack:
        pipes = [[stack.enter_context(end) for end in multiprocessing.Pipe(False)] for _ in iterator._workers]
        for requests, (_, sender) in zip(iterator._index_queues, pipes, strict=True):
            requests.put(_Call(_send_state, sender))
        states = []
        for worker, (receiver, _) in zip(iterator._workers, pipes, strict=True):
            while not receiver.poll(0.1):
                if not worker.is_alive():
                    raise _death_of(worker.pid)
                if time.monotonic() > deadline:
                    raise TimeoutError(f"DataLoader worker {worker.pid} was busy for {_ANSWER_S:g} s.")
            states.append(receiver.recv_bytes())
    return iterator._base_seed, states


def start(loader: DataLoader[Any], seed: int | None, states: list[bytes]) -> None:
    """Give a loader new persistent workers, as if they had made passes before. This draws from generators."""
    plan(loader, Pass(indices=loaders.Indices(skip=None), seed=seed))
    loader._iterator = None
    try:
        iterator: Any = loader._get_iterator()
    finally:
        plan(loader, None)
    loader._iterator = iterator
    if len(states) == loader.num_workers:
        for requests, state in zip(iterator._index_queues, states, strict=True):
            requests.put(_Call(_set_state, state))


def stop(loader: DataLoader[Any]) -> None:
    """Let persistent workers go. They end once nobody holds their iterator."""
    if loader.persistent_workers:
        loader._iterator = None


def before_next_pass(loader: object, call: Callable[[Any], object] | None) -> bool:
    """Hear of a watched loader's next pass in time to `start` its workers, or with None no longer.

    Returns False if it cannot.
    """
    if not loaders.is_torch(loader) or type(loader).__iter__ is not DataLoader.__iter__:
        return False
    if call and loader.persistent_workers:
        loader._iterator = _Deferred(call)  # type: ignore[assignment]
    elif isinstance(loader._iterator, _Deferred):
        loader._iterator = None
    return True


class _Deferred:
    """Stands for a persistent iterator, which a loader resets as each pass begins."""

    def __init__(self, call: Callable[[Any], object]) -> None:
        self._call = call

    def _reset(self, loader: Any) -> None:
        loader._iterator = None
        self._call(loader)
        if loader._iterator is None:
            loader._iterator = loader._get_iterator()
        else:
            loader._iterator._reset(loader)


# The hook.


@functools.cache
def _install() -> None:
    base = dataloader._BaseDataLoaderIter
    original = require(base, "__init__", takes=("self", "loader"))
    stock_reset = require(base, "_reset", takes=("self", "loader", "first_iter"))
    stock_next_index = require(base, "_next_index", takes=("self",))
    with_workers = dataloader._MultiProcessingDataLoaderIter  # `_Iterator` overrides these.
    require(with_workers, "_reset", takes=("self", "loader", "first_iter"), called_in=with_workers)
    require(with_workers, "_try_get_data", takes=("self", "timeout"), called_in=with_workers)
    require(with_workers, "_process_data", takes=("self", "data", "worker_idx"), called_in=with_workers)

    @functools.wraps(original)
    def init(self: Any, loader: DataLoader[Any]) -> None:
        for watcher in _watchers:
            watcher(loader)
        original(self, loader)
        if _watchers or loader in _plans:
            _adopt(self, loader)

    @functools.wraps(stock_reset)
    def reset(self: Any, loader: DataLoader[Any], first_iter: bool = False) -> None:
        if hasattr(self, "_endospore_asked"):
            _begin(self, loader)
        stock_reset(self, loader, first_iter)

    @functools.wraps(stock_next_index)
    def next_index(self: Any) -> Any:
        indices = stock_next_index(self)
        if (asked := getattr(self, "_endospore_asked", None)) is not None:
            asked.append(indices.copy() if type(indices) is list else indices)
        return indices

    base.__init__, base._reset, base._next_index = init, reset, next_index  # type: ignore[method-assign]


def _begin(iterator: Any, loader: DataLoader[Any]) -> None:
    """Note a pass's indices if a job reads the loader, and give a subclass's iterator the planned `rest`."""
    planned = _plans.get(loader)
    is_wanted = planned or loader in _asked or loader.persistent_workers or hasattr(loader, "state_dict")
    iterator._endospore_asked = None
    if is_wanted and not isinstance(loader.dataset, IterableDataset):
        iterator._endospore_asked = _asked[loader] = deque(maxlen=_MOST_ASKED)
    if type(iterator) not in _STOCK:
        rest = planned.indices.rest if planned else None
        iterator._index_sampler = loader._index_sampler if rest is None else rest
        if rest is not None:
            iterator._sampler_iter = iter(rest)


def _adopt(iterator: Any, loader: DataLoader[Any]) -> None:
    """The iterator has yet to start its workers."""
    _begin(iterator, loader)
    if planned := _plans.get(loader):
        iterator._dataset = planned.indices.dataset(iterator._dataset)
    if not loader.num_workers:
        if planned and type(iterator) is dataloader._SingleProcessDataLoaderIter:
            iterator._sampler_iter = _plans.pop(loader).indices.of(loader, iterator._sampler_iter)
        return
    iterator._endospore = None, 0
    if planned and planned.seed is not None:
        iterator._base_seed = planned.seed
    own = loader.worker_init_fn
    loader.worker_init_fn = _StartWorker(own.own if isinstance(own, _StartWorker) else own, loader.collate_fn)
    if type(iterator) is dataloader._MultiProcessingDataLoaderIter:
        iterator.__class__ = _Iterator
        if loaders.is_seekable(loader) and (planned or loader.persistent_workers):
            iterator._collate_fn = _Collate(iterator._collate_fn)


class _Iterator(dataloader._MultiProcessingDataLoaderIter):
    def _reset(self, loader: DataLoader[Any], first_iter: bool = False) -> None:
        self._pass = planned = _plans.pop(loader, None) or Pass()
        count, self._given = self._num_workers, planned.indices.skip or 0
        self._latest = list(planned.states) if len(planned.states) == count else [None] * count
        planned.rounds.append((self._given, list(self._latest)))
        for requests, state in zip(self._index_queues, self._latest, strict=True):
            if state is not None:
                requests.put(_Call(_set_generators, state))
        self._index_sampler = planned.indices.of(loader)
        try:
            super()._reset(loader, first_iter)
        finally:
            self._index_sampler = loader._index_sampler

    def _try_get_data(self, timeout: float = _POLL_S) -> Any:
        try:
            return super()._try_get_data(timeout)  # type: ignore[no-untyped-call]
        except (OSError, EOFError) as error:  # A batch's memory comes from its worker, which may be dying.
            running = [w for w, is_used in zip(self._workers, self._workers_status, strict=True) if is_used]
            ended = wait([worker.sentinel for worker in running], _DYING_S)
            for worker in running:
                if worker.sentinel in ended:
                    raise _death_of(worker.pid) from error
            raise

    def _process_data(self, data: Any, worker_idx: int) -> Any:
        data = super()._process_data(data, worker_idx)  # type: ignore[no-untyped-call]
        if not isinstance(self._collate_fn, _Collate):
            return data
        batch, state = data
        self._latest[worker_idx], self._given = state.value, self._given + 1
        if self._given % self._num_workers == 0:
            self._pass.rounds.append((self._given, list(self._latest)))
        return batch


_STOCK = dataloader._SingleProcessDataLoaderIter, dataloader._MultiProcessingDataLoaderIter, _Iterator


# In a worker process.


class _Opaque:
    """Keeps the loader's memory-pinning thread from walking through a value."""

    def __init__(self, value: Any) -> None:
        self.value = value


class _Collate:
    """Sends the worker's generators along with each batch."""

    def __init__(self, collate: Callable[[Any], Any]) -> None:
        self._collate = collate

    def __call__(self, samples: Any) -> tuple[Any, _Opaque]:
        return self._collate(samples), _Opaque(generators.capture(_this_worker[0].generators))


class _Worker:
    def __init__(self, collate: object) -> None:
        info = get_worker_info()
        self.parts = {"dataset": info.dataset if info else None, "collate": collate}
        self.attributes = Attributes(self.parts)
        self.generators = [*generators.find(self.parts["dataset"])]
        self.generators += [found for found in generators.find(collate) if found not in self.generators]


_this_worker: list[_Worker] = []


class _StartWorker:
    __slots__ = ("collate", "own")

    def __init__(self, own: Callable[[int], None] | None, collate: object) -> None:
        self.own, self.collate = own, collate

    def __call__(self, worker: int) -> None:
        if hasattr(signal, "sigwaitinfo"):
            signal.signal(signal.SIGUSR1, signal.SIG_IGN)
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
            threading.Thread(target=_end_when_the_loader_says, daemon=True).start()
        _watchers.clear()
        try:
            if self.own:
                self.own(worker)
        finally:
            _this_worker[:] = [_Worker(self.collate)]


def _end_when_the_loader_says() -> None:
    """Make a loader's worker ignore a scheduler's SIGTERM, so that the job can save first."""
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != os.getppid():
        pass
    os._exit(0)


class _Call:
    """Runs in a worker, in order with its tasks, as the worker takes it from its queue.

    Torch's worker loop has no message for this. Raising `queue.Empty` makes it wait for the next one.
    """

    def __init__(self, function: Callable[[Any], None], argument: Any) -> None:
        self._arguments = function, argument

    def __reduce__(self) -> tuple[Any, ...]:
        return _call, self._arguments


def _call(function: Callable[[Any], None], argument: Any) -> NoReturn:
    function(argument)
    raise queue.Empty


def _set_generators(states: list[Any]) -> None:
    generators.restore(states, _this_worker[0].generators)


def _send_state(sender: Connection) -> None:
    worker = _this_worker[0]
    with sender, contextlib.suppress(BrokenPipeError):
        state = generators.capture(worker.generators), worker.attributes.changes(worker.parts)
        sender.send_bytes(msgspec.msgpack.encode(state))


def _set_state(data: bytes) -> None:
    states, changes = msgspec.msgpack.decode(data)
    _set_generators(states)
    _this_worker[0].attributes.restore(_this_worker[0].parts, changes)
