"""The caller's loop: it makes the actors, keeps one call open to each, and shows what they report."""

from __future__ import annotations

import contextlib
import secrets
import signal
import threading
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

import ray
from ray._raylet import IMPLICIT_RESOURCE_PREFIX

from endospore.integrations.ray.actor import LauncherActor
from endospore.integrations.ray.actor_messages import Command, Report
from endospore.integrations.ray.ray_connection import node_resources
from endospore.integrations.ray.resources import Needs
from endospore.integrations.ray.roster import Roster
from endospore.launcher.console import Console
from endospore.launcher.output import remark

_TURN_S = 0.1
_QUIET_WAIT_S = 10.0  # Before saying what is waited for.
_LAST_OUTPUT_S = 120.0
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP)
_REMARKS = (b"[endospore] ", b"endospore: ")


class Supervisor:
    def __init__(
        self, command: Command, needs: Needs, max_restarts: int, timeout_s: float, *, is_local: bool
    ) -> None:
        self._command, self._needs, self._timeout_s, self._is_local = command, needs, timeout_s, is_local
        self._roster = Roster(needs.least_nodes, needs.most_nodes, max_restarts, remark)
        self._console = Console(_LAST_OUTPUT_S, on_room=lambda: None)
        self._calls: dict[Any, int] = {}
        self._due = dict.fromkeys(range(needs.most_nodes), 0.0)  # When to call those with no open call.
        self._deaths: Counter[int] = Counter()
        self._said: Counter[tuple[int | None, bytes]] = Counter()  # By node, and with None, as shown.
        self._signals: list[int] = []
        self._interrupts = 0
        self._explained: float | None = None

    def run(self) -> int:
        with self._noting_signals(), self._console.installed(), contextlib.ExitStack() as stack:
            if self._is_local and (shortage := self._local_shortage()):
                remark(shortage)
                return 2
            actors, actor_class = [], self._actor_class()
            for _ in range(self._needs.most_nodes):
                actors.append(actor_class.remote(self._needs.per_node["CPU"], self._needs.per_node["GPU"]))
                stack.callback(ray.kill, actors[-1])
            while (status := self._review(time.monotonic())) is None:
                self._call(actors)
                self._listen()
            return status

    def _actor_class(self) -> Any:
        resources = dict(self._needs.per_node)
        if self._is_local:  # As under `endospore run`, workers may outnumber the cores.
            resources["CPU"] = 0
        else:  # Every node has 1 of any resource with this prefix, so no two actors share a node.
            resources[f"{IMPLICIT_RESOURCE_PREFIX}endospore-{secrets.token_hex(8)}"] = 1
        return ray.remote(LauncherActor).options(
            num_cpus=resources.pop("CPU"),
            num_gpus=resources.pop("GPU"),
            memory=resources.pop("memory", None),
            resources=resources,
            max_restarts=-1,
            lifetime="detached",
        )

    def _local_shortage(self) -> str | None:
        (own,) = node_resources()
        for name, amount in self._needs.per_node.items():
            if name != "CPU" and (needed := amount * self._needs.least_nodes) > own.get(name, 0):
                return f"the run needs {needed:g} {name}, and this machine has {own.get(name, 0):g}"
        return None

    def _review(self, now: float) -> int | None:
        roster = self._roster
        while self._signals:
            roster.request_stop(now)
            if self._signals.pop() == signal.SIGINT:
                self._interrupts += 1
                if self._interrupts > 1:
                    remark("interrupted")
                    return 130
                remark("press Ctrl-C again to quit without waiting for the save")
        status = roster.review(now)
        if status is None and (since := roster.waiting_since) is not None:
            is_late = now > since + self._timeout_s
            if is_late or (now > since + _QUIET_WAIT_S and self._explained != since):
                self._explained = since
                shortage = self._needs.describe_shortage(roster.present, node_resources())
                verdict = "Gave up after" if is_late else "Waiting for up to"
                remark(f"{shortage}. {verdict} {self._timeout_s:g} s (see --placement-timeout).")
            if is_late:
                return 1
        return status

    def _call(self, actors: list[Any]) -> None:
        now, console = time.monotonic(), self._console
        has_room = console.is_hurried or not (console.output.is_full or console.errors.is_full)
        for index in [index for index, due in self._due.items() if due <= now]:
            del self._due[index]
            order, stop = self._roster.order(index), self._roster.must_stop(now)
            self._calls[actors[index].attend.remote(self._command, order, stop, has_room)] = index

    def _listen(self) -> None:
        if not self._calls:
            time.sleep(_TURN_S)
            return
        ray.wait(list(self._calls), timeout=_TURN_S)
        for call in ray.wait(list(self._calls), num_returns=len(self._calls), timeout=0)[0]:
            index, now = self._calls.pop(call), time.monotonic()
            try:
                report = ray.get(call)
            except ray.exceptions.RayError as error:
                self._miss(index, error, now)
            else:
                self._due[index], self._deaths[index] = now, 0
                self._show(index, report)
                self._roster.hear(index, report, now)

    def _miss(self, index: int, error: Exception, now: float) -> None:
        """The call that is open when an actor dies may say so even though Ray restarts it. The next won't."""
        self._roster.miss(index, now)
        self._deaths[index] += not isinstance(error, ray.exceptions.ActorUnavailableError)
        if self._deaths[index] < 3:
            self._due[index] = now + _TURN_S
            return
        for line in f"an actor has failed for good: {error}".splitlines():
            remark(line)
        self._roster.request_stop(now, 1)

    def _show(self, index: int, report: Report) -> None:
        """Every launcher makes the head's remarks, and they are shown once."""
        lines = []
        for line in report.errors.splitlines(keepends=True):
            if line.startswith(_REMARKS):
                self._said[index, line] += 1
                if self._said[index, line] <= self._said[None, line]:
                    continue
                self._said[None, line] += 1
            lines.append(line)
        for outlet, text in ((self._console.output, report.output), (self._console.errors, b"".join(lines))):
            if text:
                outlet.write(text)

    @contextlib.contextmanager
    def _noting_signals(self) -> Iterator[None]:
        def note(number: int, _: object) -> None:
            self._console.hurry()
            self._signals.append(number)

        is_main = threading.current_thread() is threading.main_thread()
        heeded = [n for n in _STOP_SIGNALS if is_main and signal.getsignal(n) not in (signal.SIG_IGN, None)]
        previous = {number: signal.signal(number, note) for number in heeded}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
