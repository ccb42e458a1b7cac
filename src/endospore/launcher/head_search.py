"""Finding a run's head: at the endpoint, or where the run's folder says. If it is dead, its lock is taken."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from msgspec.structs import replace

from endospore.errors import CheckpointError
from endospore.launcher import launcher_messages as m
from endospore.launcher.head_lock import HeadLock, HeadRecord
from endospore.launcher.launch_config import LaunchConfig
from endospore.recovery.protocol.messages import Heartbeat
from endospore.recovery.rpc.channel import Channel, StrangerError

_REDIAL_S = 0.1
_DIAL_TIMEOUT_S = 2.0


class Claim(NamedTuple):
    """This launcher is the head, by `record`. `lost` names the node that was."""

    lock: HeadLock
    record: HeadRecord
    lost: str


class Answer(NamedTuple):
    """A launcher of `run` has answered at `host`."""

    channel: Channel[Any]
    host: str
    run: str
    term: int = 0


Finding = Answer | Claim | Literal["stranger", "ended"]


def dial_launcher(address: tuple[str, int], token: bytes) -> Answer:
    """Raises `StrangerError` if what answers lacks the token, and another `OSError` if nothing does."""
    channel = Channel.dial(address, token, m.Order | Heartbeat, timeout_s=_DIAL_TIMEOUT_S)
    with contextlib.ExitStack() as stack:
        stack.enter_context(channel.socket)
        if not isinstance(hello := channel.take(), m.HeadHello):
            raise StrangerError("it is no launcher")
        answer = Answer(channel, channel.socket.getpeername()[0], hello.run)
        stack.pop_all()
    return answer


def summon(answer: Answer, info: m.RunInfo) -> None:
    """Tell a launcher of a run that is under way, and hang up. It joins if it has begun none of its own."""
    with answer.channel.socket:
        answer.channel.send(info)


def at_endpoint(config: LaunchConfig, cancelled: threading.Event) -> Finding | None:
    """Wait for any head at the endpoint. This is for a launcher that knows of no folder."""
    while not cancelled.is_set():
        try:
            return dial_launcher(config.rendezvous.endpoint, config.token)
        except StrangerError:
            return "stranger"
        except OSError:
            cancelled.wait(_REDIAL_S)
    return None


def through_folder(
    config: LaunchConfig,
    cancelled: threading.Event,
    info: m.RunInfo,
    *,
    lost_term: int | None,
    node: str,
    own_endpoint: Callable[[], tuple[str, int]],
) -> Finding | None:
    """Wait until the recorded head answers, or its lock comes free. `lost_term` is known not to answer."""
    assert info.folder is not None
    lock = HeadLock(info.folder, info.run)
    while not cancelled.is_set():
        with contextlib.suppress(CheckpointError):  # The head lives, or the storage is out of reach too.
            if (record := lock.read()) is None:
                return "ended"
            if record.term == lost_term:
                with contextlib.suppress(CheckpointError), contextlib.ExitStack() as stack:
                    lock.acquire()
                    stack.callback(lock.release)
                    lock.write(
                        own := replace(record, term=record.term + 1, head=node, endpoint=own_endpoint())
                    )
                    stack.pop_all()
                    return Claim(lock, own, record.head)
                if lock.read() != record:
                    continue
            with contextlib.suppress(OSError):
                address = record.endpoint if record.term else config.rendezvous.endpoint
                answer = dial_launcher(address, config.token)
                if answer.run == info.run and record.head != node:
                    return answer._replace(term=record.term)
                summon(answer, info)
            lost_term = record.term
        cancelled.wait(_REDIAL_S)
    return None
