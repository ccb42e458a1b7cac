"""A launcher that is not the head: it joins a run, and looks for the next head if it loses one."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable
from functools import partial

from endospore.errors import EndosporeError, LockedError
from endospore.launcher import head_search
from endospore.launcher import launcher_messages as m
from endospore.launcher.head_search import Answer, Claim, Finding
from endospore.launcher.last_breath import write_last_breath
from endospore.launcher.launch_config import LaunchConfig
from endospore.launcher.node import Node
from endospore.launcher.node_channel import NodeChannel
from endospore.launcher.output import remark
from endospore.launcher.secret import HOW_TO_SHARE
from endospore.recovery.protocol.messages import RESUME_ME
from endospore.recovery.rpc.event_loop import EventLoop
from endospore.recovery.state.job_state import INHERITANCE_WAIT_S


class Follower:
    """Obeys the head. When that connection breaks, the head is dead or this node is cut off.

    The head's lock tells which. The first launcher to get it calls `take_over`, and the others join that
    one with their workers alive. If the run has ended, or no head is found in time, they save what they can.
    """

    def __init__(
        self,
        config: LaunchConfig,
        loop: EventLoop,
        stack: contextlib.ExitStack,
        node: Node,
        own_endpoint: Callable[[], tuple[str, int]],
        take_over: Callable[[Claim], object],
    ) -> None:
        self._config, self._loop, self._node = config, loop, node
        self._own_endpoint, self._take_over = own_endpoint, take_over
        self._endpoint = "{}:{}".format(*config.rendezvous.endpoint)
        self._channel: NodeChannel | None = None
        self._finding: Finding | None = None
        self._joined: tuple[str, int] | None = None  # The run and the term of the last head.
        self._deadline = 0.0
        self._closed = threading.Event()
        stack.callback(self._closed.set)
        node.report = self._report
        self._search()

    def request_stop(self) -> None:
        if not self._node.has_ranks:
            self._loop.finish(RESUME_ME)
            return
        self._node.obey(m.Stopping())
        self._report(m.Stop())
        self._deadline = min(self._deadline, time.monotonic() + self._config.grace_s)

    def review(self) -> None:
        """Act on what the search has found. The main loop calls this in each turn."""
        finding, node = self._finding, self._node
        if self._channel or node.is_clearing:
            return
        if isinstance(finding, Answer):
            self._join(finding)
        elif isinstance(finding, Claim):
            self._take_over(finding)
        elif finding == "stranger":
            remark(
                f"what answers at {self._endpoint} is not this run's launcher. "
                f"All nodes need the same secret, --rdzv-id and release of endospore. {HOW_TO_SHARE}"
            )
            self._loop.finish(2)
        elif (
            finding == "ended"
            or time.monotonic() > self._deadline
            or (node.is_stopping and not node.info.folder)
        ):
            self._give_up(has_ended=finding == "ended")

    def _report(self, report: m.Report) -> None:
        if self._channel:
            self._channel.send(report)

    def _search(self) -> None:
        config, info = self._config, self._node.info
        patience_s = config.rendezvous.patience_s(have_met=self._joined is not None)
        patience_s += INHERITANCE_WAIT_S if info.folder else 0
        self._channel, self._finding, self._deadline = None, None, time.monotonic() + patience_s
        search: Callable[[], Finding | None] = partial(head_search.at_endpoint, config, self._closed)
        if info.folder:
            search = partial(
                head_search.through_folder,
                config,
                self._closed,
                info,
                lost_term=self._joined[1] if self._joined and self._joined[0] == info.run else None,
                node=self._node.name,
                own_endpoint=self._own_endpoint,
            )

        def find() -> None:
            self._loop.soon(setattr, self, "_finding", search())

        threading.Thread(target=find, name="endospore-head-search", daemon=True).start()

    def _join(self, answer: Answer) -> None:
        connection, rendezvous = answer.channel.socket, self._config.rendezvous
        self._joined = answer.run, answer.term
        address = rendezvous.local_address or connection.getsockname()[0]
        self._channel = NodeChannel(
            answer.channel,
            rendezvous.silence_s,
            opening=self._node.make_join(address, head_address=answer.host),
            on_message=partial(self._loop.soon, self._obey),
            on_lost=partial(self._loop.soon, self._lose, answer.host),
        )

    def _obey(self, _: NodeChannel, order: m.Order) -> None:
        if isinstance(order, m.Assignment) and self._node.head_is_lost and self._node.is_stopping:
            self._report(m.Stop())
        self._node.obey(order)

    def _lose(self, host: str, _: NodeChannel, cause: str, silent_s: float) -> None:
        remark(f"lost the launcher at {host} ({cause})")
        self._node.mark_head_lost(silent_s)
        self._search()

    def _give_up(self, *, has_ended: bool) -> None:
        node = self._node
        if not node.is_idle:
            node.obey(m.Clear(patience_s=0))
            return
        why = (
            "the run has ended without this node" if has_ended else f"no launcher answers at {self._endpoint}"
        )
        if not (node.folder and node.has_ranks):
            remark(why if has_ended else f"{why} (see --rdzv-endpoint)")
        else:
            try:
                saved = write_last_breath(node.saver(node.placement), node.folder).step
                remark(f"{why}. Step {saved} is saved; start the run again to resume.")
            except EndosporeError as error:
                if isinstance(error, LockedError) and time.monotonic() < self._deadline:
                    return  # Another node may be writing, and need this one's slots.
                remark(f"{why}. No last-breath checkpoint: {error}")
        lacks_nodes = self._config.rendezvous.allocated_nodes and self._joined and not has_ended
        self._loop.finish(RESUME_ME if node.is_stopping or lacks_nodes else 1)
