"""The actor on each node. It runs `endospore run` as a child process, and reports on it."""

from __future__ import annotations

import contextlib
import os
import secrets
import selectors
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import ray

from endospore.integrations.ray.actor_messages import Command, Order, Report
from endospore.integrations.ray.notices import PIPE_VARIABLE, Notice, as_endpoint
from endospore.launcher import linux
from endospore.recovery.rpc.channel import listen

ORPHANED_S = 30.0  # Under the minute for which Ray's nodes outlive their cluster's head.
_NEWS_WAIT_S, _IDLE_WAIT_S = 0.25, 0.05
_READ_BYTES = 1 << 20


class LauncherProcess:
    """It is killed when the thread that made it ends, and its workers with it."""

    def __init__(self, arguments: Sequence[str], folder: str, environment: Mapping[str, str]) -> None:
        self._pipes, theirs = zip(*(os.pipe() for _ in range(3)), strict=True)
        self._rest = dict.fromkeys(self._pipes, b"")
        self._selector = selectors.DefaultSelector()
        try:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "endospore", "run", *arguments],
                cwd=folder,
                env={**environment, PIPE_VARIABLE: str(theirs[2])},
                stdin=subprocess.DEVNULL,
                stdout=theirs[0],
                stderr=theirs[1],
                pass_fds=theirs[2:],
                start_new_session=True,
                preexec_fn=partial(_prepare_child, os.getpid()),
            )
        finally:
            for descriptor in theirs:
                os.close(descriptor)
        for descriptor in self._pipes:
            os.set_blocking(descriptor, False)
            self._selector.register(descriptor, selectors.EVENT_READ)

    def read(self, *, with_output: bool) -> tuple[bytes, bytes, bytes, int | None]:
        """Wait briefly for whole lines of output, errors and notices. The status comes with the last."""
        if with_output:
            self._selector.select(_NEWS_WAIT_S)
        else:
            time.sleep(_NEWS_WAIT_S)
        status = self.process.poll() if with_output else None
        output, errors, notices = (
            self._lines(pipe, is_last=status is not None) if with_output or pipe == self._pipes[2] else b""
            for pipe in self._pipes
        )
        return output, errors, notices, status

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self._selector.close()
        for descriptor in self._pipes:
            os.close(descriptor)

    def _lines(self, pipe: int, *, is_last: bool) -> bytes:
        text = self._rest[pipe]
        with contextlib.suppress(BlockingIOError):
            text += os.read(pipe, _READ_BYTES)
        end = len(text) if is_last or len(text) > _READ_BYTES else max(map(text.rfind, b"\r\n")) + 1
        self._rest[pipe] = text[end:]
        return text[:end]


def _prepare_child(parent: int) -> None:
    """Ray's processes block and ignore signals, which a child would inherit."""
    linux.die_with_parent(parent)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGCHLD):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


class LauncherActor:
    """Outlives its caller, so that it can have the run saved. Then it removes itself."""

    def __init__(self, cpus: float, gpus: int) -> None:
        context = ray.get_runtime_context()
        self._name, self._host = secrets.token_hex(8), str(ray.util.get_node_ip_address())
        self._cpus, self._gpus = cpus, gpus
        self._copy = Path.cwd() if context.runtime_env.get("working_dir") else None
        self._launcher: LauncherProcess | None = None
        self._state = Report(actor=self._name, host=self._host)
        self._is_stopping, self._called_at = False, time.monotonic()
        self._lock = threading.Lock()
        threading.Thread(target=self._watch_caller, args=(context.current_actor,), daemon=True).start()

    def attend(self, command: Command, order: Order | None, stop: bool, with_output: bool) -> Report:
        """Make `order` the launcher that runs here, ask it to `stop` if so, and wait briefly for news."""
        with self._lock:
            order = order if order and order.actor == self._name else None
            if order != self._state.order:
                self._close_launcher()
                self._update(order=order, endpoint=None, has_folder=False, status=None, problem=None)
                if order:
                    self._start(command, order)
            report = self._attend(stop=stop, with_output=with_output)
            self._called_at = time.monotonic()
            return report

    def _attend(self, *, stop: bool, with_output: bool) -> Report:
        if self._launcher is None:
            time.sleep(_IDLE_WAIT_S)
            return self._state
        if stop and not self._is_stopping:
            self._is_stopping = True
            self._launcher.process.terminate()
        output, errors, notices, status = self._launcher.read(with_output=with_output)
        for line in notices.splitlines():
            self._note(msgspec.json.decode(line, type=Notice))
        if status is not None:
            self._update(status=status)
            self._close_launcher()
        return replace(self._state, output=output, errors=errors)

    def _note(self, notice: Notice) -> None:
        if notice.endpoint:
            self._update(endpoint=notice.endpoint)
        if folder := notice.folder:
            self._update(has_folder=True)
            if (
                self._copy
                and "://" not in folder
                and (self._copy / folder).resolve().is_relative_to(self._copy)
            ):
                self._update(
                    problem=f"the run's folder {folder!r} is in Ray's copy of the working directory, which "
                    "no other node sees and Ray deletes. Give the job a shared folder or an object store."
                )

    def _start(self, command: Command, order: Order) -> None:
        folder = str(self._copy or command.folder)
        if not Path(folder).is_dir():
            self._update(
                status=2,
                problem=f"the node {self._host} has no folder {folder!r}. Start in a folder that all nodes "
                "share, or have Ray copy one to them with --working-dir.",
            )
            return
        if order.head is None:
            with listen(self._host, 0) as probe:
                self._update(endpoint=as_endpoint(self._host, probe.getsockname()[1]))
        meeting = [
            f"--rdzv-id=ray-{order.attempt}",
            f"--rdzv-endpoint={order.head or self._state.endpoint}",
            f"--rdzv-conf={command.rdzv_conf},is_host={order.head is None}",
            f"--local-addr={self._host}",
        ]
        arguments = [*command.flags, *meeting, "--", *command.program]
        self._launcher = LauncherProcess(arguments, folder, self._environment(command))
        self._is_stopping = False

    def _environment(self, command: Command) -> dict[str, str]:
        """Where another scheduler has started Ray, its variables describe that, and not this run."""
        own = {name: value for name, value in os.environ.items() if not name.startswith(("PET_", "SLURM_"))}
        if own.get("OMP_NUM_THREADS") == str(int(self._cpus)):  # Ray's, meant for one process.
            own["OMP_NUM_THREADS"] = str(max(1, int(self._cpus) // command.workers))
        if not self._gpus:
            own["CUDA_VISIBLE_DEVICES"] = ""
        return {**own, **command.environment}

    def _update(self, **changes: Any) -> None:
        self._state = replace(self._state, **changes)

    def _close_launcher(self) -> None:
        if self._launcher:
            self._launcher.close()
            self._launcher = None

    def _watch_caller(self, handle: object) -> None:
        while True:
            time.sleep(1)
            with self._lock:
                if time.monotonic() > self._called_at + ORPHANED_S:
                    while self._launcher:
                        self._attend(stop=True, with_output=True)
                    ray.kill(handle)
                    return
