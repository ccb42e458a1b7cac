"""`launch`: one launcher from its start to its exit status, as a run's head or as a follower."""

from __future__ import annotations

import contextlib
import pkgutil
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path

from endospore.errors import UsageError
from endospore.host.limits import raise_open_files_limit
from endospore.launcher import launcher_messages as m
from endospore.launcher.acceptor import Acceptor
from endospore.launcher.console import Console
from endospore.launcher.follower import Follower
from endospore.launcher.head import Head
from endospore.launcher.head_search import Claim, dial_launcher, summon
from endospore.launcher.launch_config import EVERYWHERE, LOOPBACK, LaunchConfig, Rendezvous
from endospore.launcher.node import Node
from endospore.launcher.output import remark
from endospore.launcher.succession import await_writer
from endospore.recovery.rpc.channel import listen
from endospore.recovery.rpc.event_loop import EventLoop

_SUMMONS_INTERVAL_S = 0.5
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP)


def launch(
    config: LaunchConfig,
    on_head: Callable[[str, int], object] = lambda host, port: None,
    on_folder: Callable[[str], object] = lambda folder: None,
) -> int:
    """Run a program's workers to their end. Returns 0, 75 after a requested stop, or 1 after a failure.

    Args:
        on_head: Called when this launcher takes over a run, with the endpoint at which others can join.
        on_folder: Called when it learns the run's folder, through which it finds a new head by itself.
    """
    raise_open_files_limit()
    await_writer(config.program, config.grace_s)
    with contextlib.ExitStack() as stack:
        loop = stack.enter_context(contextlib.closing(EventLoop(config.poll_s)))
        console = Console(config.grace_s, on_room=lambda: loop.soon(node.review))
        stack.enter_context(_stop_signals(loop, console, lambda: launcher.role.request_stop()))
        stack.enter_context(console.installed())
        listener = _claim_endpoint(config.rendezvous)
        node = Node(config, loop, stack, console)
        launcher = _RoleSwitch(config, loop, stack, node, listener, on_head)
        note_folder = cache(on_folder)

        def review() -> None:
            if folder := node.info.folder or node.folder:
                note_folder(folder)
            node.review()
            launcher.role.review()

        loop.soon(review)
        status = loop.run(review)
        node.cancel_last_breath()
        if node.folder and config.exporter:
            pkgutil.resolve_name(config.exporter)(node.folder)
        if config.status_file and isinstance(launcher.role, Head):
            _write_status(config.status_file, status)
        return status


def _write_status(path: Path, status: int) -> None:
    try:
        path.write_text(f"{status}\n")
    except OSError as error:
        remark(f"cannot write the status to {path}: {error.strerror}")


class _RoleSwitch:
    """Changes between the two roles: a follower takes over from a lost head, and a head gives way."""

    role: Head | Follower

    def __init__(
        self,
        config: LaunchConfig,
        loop: EventLoop,
        stack: contextlib.ExitStack,
        node: Node,
        listener: socket.socket | None,
        on_head: Callable[[str, int], object],
    ) -> None:
        self._config, self._loop, self._node, self._on_head = config, loop, node, on_head
        self._role_stack = stack.enter_context(contextlib.ExitStack())
        self._stack = stack
        self._acceptor: Acceptor | None = None
        self._has_endpoint = listener is not None
        if listener is None:
            self._follow()
        elif not config.rendezvous.has_peers:  # Then the endpoint is the store's.
            self._lead(listener, listener.getsockname()[:2])
        else:
            endpoint = self._accept_at(listener)
            self._lead(listen(endpoint[0], 0), endpoint)

    def _accept_at(self, listener: socket.socket) -> tuple[str, int]:
        self._acceptor = Acceptor(self._config, self._loop, self._node, listener, self._on_summons)
        self._stack.callback(self._acceptor.close)
        return self._acceptor.address

    def _lead(
        self,
        store_listener: socket.socket,
        endpoint: tuple[str, int],
        claim: Claim | None = None,
    ) -> None:
        node, loop = self._node, self._loop
        self._role_stack.close()
        give_way = partial(loop.soon, self._give_way)
        head = Head(self._config, loop, self._role_stack, node, store_listener, endpoint, claim, give_way)
        self.role, join = head, node.make_join(endpoint[0])
        node.report = partial(loop.soon, head.hear, join.node)
        head.admit(join, node.obey)
        if self._acceptor:
            self._acceptor.head = head

    def _follow(self) -> None:
        self._role_stack.close()
        self.role = Follower(
            self._config, self._loop, self._role_stack, self._node, self._own_endpoint, self._take_over
        )

    def _own_endpoint(self) -> tuple[str, int]:
        """Where this launcher would lead. From now on it answers there."""
        address = self._node.address
        return address, (self._acceptor.address if self._acceptor else self._accept_at(listen(address, 0)))[1]

    def _take_over(self, claim: Claim) -> None:
        endpoint = claim.record.endpoint
        self._on_head(*endpoint)
        self._lead(listen(endpoint[0], 0), endpoint, claim)
        if not self._has_endpoint:
            self._role_stack.callback((ended := threading.Event()).set)
            threading.Thread(
                target=self._summon, args=(ended,), name="endospore-summons", daemon=True
            ).start()

    def _give_way(self) -> None:
        assert self._acceptor is not None
        self._acceptor.send_away()
        self._node.mark_head_lost()
        self._follow()

    def _on_summons(self, info: m.RunInfo, own_address: str) -> None:
        """Give up the lead and join the caller's run, unless this launcher has begun one of its own."""
        if isinstance(self.role, Head) and self.role.is_unused and info.run != self._node.info.run:
            remark(f"the run in {info.folder} is under way, so this launcher joins it")
            self._node.info, self._node.address = info, own_address
            self._give_way()

    def _summon(self, ended: threading.Event) -> None:
        """Tell any launcher that comes to listen at the endpoint of this run, which is led from here."""
        while not ended.wait(_SUMMONS_INTERVAL_S):
            with contextlib.suppress(OSError):
                summon(dial_launcher(self._config.rendezvous.endpoint, self._config.token), self._node.info)


def _claim_endpoint(rendezvous: Rendezvous) -> socket.socket | None:
    """Return a socket at the endpoint if this launcher is to lead, by its flags or by listening."""
    (host, port), must_lead = rendezvous.endpoint, rendezvous.is_head
    if must_lead is False:
        return None
    host = (must_lead and rendezvous.local_address) or host
    try:
        address = str(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][4][0])
        # Many hosts map their own name to loopback, where no other could reach them.
        if address.startswith("127.") and host not in ("localhost", address):
            address = EVERYWHERE
        return listen(LOOPBACK if host == "localhost" else address, port)
    except OSError as error:
        if must_lead:
            raise UsageError(
                f"cannot listen at {host}:{port}: {error.strerror}. "
                + (
                    "Choose another port."
                    if rendezvous.has_peers
                    else "Leave the port out to get a free one."
                )
            ) from error
        return None


@contextlib.contextmanager
def _stop_signals(loop: EventLoop, console: Console, request_stop: Callable[[], None]) -> Iterator[None]:
    interrupted = False

    def heed(number: int) -> None:
        nonlocal interrupted
        if number == signal.SIGINT and interrupted:
            remark("interrupted")
            loop.finish(130)
        elif number == signal.SIGINT:
            interrupted = True
            remark("press Ctrl-C again to quit without waiting for the save")
        request_stop()

    def handle(number: int, _: object) -> None:
        console.hurry()  # The loop may have ended, with only the console left to wait for.
        loop.soon(heed, number)

    # One that is ignored, as by nohup, stays so.
    heeded = [number for number in _STOP_SIGNALS if signal.getsignal(number) is not signal.SIG_IGN]
    previous = {number: signal.signal(number, handle) for number in heeded}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
