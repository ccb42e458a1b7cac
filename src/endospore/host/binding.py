"""Putting this process's threads and loader processes on their cores, and keeping them there."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from endospore.errors import UsageError
from endospore.host.cpulists import CpuList, parse_shares
from endospore.host.planner import Binding, plan_binding
from endospore.host.topology import Topology, read_text, read_topology

BINDING_VARIABLE = "ENDOSPORE_BINDING"

_THREADS_VARIABLE = "OMP_NUM_THREADS"
_SWEEP_S = 0.5
# By a part of the name that PyTorch or its libraries give a thread.
_ROLE_MARKS = {
    "gloo": "communication",
    "nccl": "communication",
    "hccl": "communication",
    "pt_data": "loaders",
}

_keeper: _AffinityKeeper | None = None
_unbound: Topology | None = None  # What this process could use before it was first bound.


def bind_worker(
    *, cpus: CpuList | Mapping[Any, CpuList] | None = None, roles: str | Mapping[str, CpuList] | None = None
) -> Binding:
    """Bind this worker to its share of the host, going by `LOCAL_RANK` and `LOCAL_WORLD_SIZE`.

    The arguments are those of `plan_binding`, except that one list of `cpus` is all for this worker.
    Unless `OMP_NUM_THREADS` is set, this also sets the number of PyTorch's threads.
    """
    global _unbound
    texts = os.environ.get("LOCAL_RANK", "0"), os.environ.get("LOCAL_WORLD_SIZE", "1")
    if not all(map(str.isdecimal, texts)) or int(texts[0]) >= int(texts[1]):
        raise UsageError(f"LOCAL_RANK must be a number below LOCAL_WORLD_SIZE, but they are {texts}.")
    rank, workers = map(int, texts)
    if cpus and not isinstance(parse_shares(cpus), dict):
        rank, workers = 0, 1
    _unbound = _unbound or read_topology()
    plan = plan_binding(_unbound, workers, cpus=cpus, roles=roles)
    for warning in plan.warnings:
        warnings.warn(warning, stacklevel=2)
    apply(plan.workers[rank])
    if _THREADS_VARIABLE not in os.environ:
        _use_threads(plan.workers[rank].threads)
    return plan.workers[rank]


def environment_for(binding: Binding) -> dict[str, str]:
    """The variables by which a launcher hands a worker, and each of its replacements, a binding."""
    threads = os.environ.get(_THREADS_VARIABLE, str(binding.threads))
    return {BINDING_VARIABLE: msgspec.json.encode(binding).decode(), _THREADS_VARIABLE: threads}


def apply_from_environment() -> None:
    """Take up the binding that `environment_for` describes, if there is one."""
    if text := os.environ.pop(BINDING_VARIABLE, None):
        apply(msgspec.json.decode(text, type=Binding))
        if (threads := os.environ.get(_THREADS_VARIABLE, "")).isdecimal() and int(threads):
            _use_threads(int(threads))


def apply(binding: Binding) -> None:
    """Bind every thread and loader process now, and those that start later as they appear."""
    global _keeper, _unbound
    _unbound = _unbound or read_topology()
    if _keeper:
        _keeper.stop()
    _keeper = _AffinityKeeper(binding)


def _use_threads(count: int) -> None:
    os.environ[_THREADS_VARIABLE] = str(count)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(count)


class _AffinityKeeper:
    """Binds each thread to its role's CPUs, and keeps doing so from a background thread.

    A new thread inherits its parent's CPUs, and gets the name that shows its role only later.
    """

    def __init__(self, binding: Binding) -> None:
        self.places = {role: set(cpus) for role, cpus in binding.roles.items()}
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._keep, name="endospore-affinity", daemon=True)
        self._sweep(everyone=True)
        if any(cpus != self.places["main"] for cpus in self.places.values()):
            self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        if self._thread.is_alive():
            self._thread.join(10 * _SWEEP_S)

    def _keep(self) -> None:
        while not self._stopped.wait(_SWEEP_S):
            self._sweep(everyone=False)

    def _sweep(self, *, everyone: bool) -> None:
        """Bind the threads that exist now. Unless `everyone`, skip those that set their own affinity."""
        for thread, role in _threads():
            with contextlib.suppress(OSError):  # It has just ended.
                now = os.sched_getaffinity(thread)
                if now != self.places[role] and (everyone or now in self.places.values()):
                    os.sched_setaffinity(thread, self.places[role])


def _threads() -> Iterator[tuple[int, str]]:
    for task in Path("/proc/self/task").iterdir():
        thread, name = int(task.name), read_text(task / "comm").lower()
        role = next((role for mark, role in _ROLE_MARKS.items() if mark in name), "compute")
        yield thread, "main" if thread == os.getpid() else role
        for child in read_text(task / "children").split():  # A loader that was spawned, and not forked.
            if read_text(Path(f"/proc/{child}/comm")).startswith("pt_data"):
                yield from ((int(inner.name), "loaders") for inner in _tasks_of(child))


def _tasks_of(process: str) -> list[Path]:
    try:
        return list(Path(f"/proc/{process}/task").iterdir())
    except OSError:
        return []


def _in_forked_child() -> None:
    global _keeper
    if _keeper:
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, _keeper.places["loaders"])
    _keeper = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_forked_child)
