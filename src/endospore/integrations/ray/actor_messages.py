"""What the caller and its actors tell each other. Each says how things stand, so a lost one does no harm."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Command:
    """`endospore run`, as it is on every node.

    Attributes:
        folder: The caller's working directory.
        flags: All but those that say where the launchers meet.
        program: The script and its arguments.
    """

    folder: str
    flags: tuple[str, ...]
    rdzv_conf: str
    program: tuple[str, ...]
    workers: int
    environment: Mapping[str, str] = field(repr=False)


@dataclass(frozen=True)
class Order:
    """A launcher that should be running.

    Attributes:
        actor: The one to run it. An actor that Ray has restarted has another name.
        attempt: Only launchers of one attempt meet.
        head: The endpoint to join, or None to lead.
    """

    number: int
    actor: str
    attempt: int
    head: str | None


@dataclass(frozen=True, kw_only=True)
class Report:
    """An actor's state, and its launcher's lines since the last report.

    Attributes:
        order: The last that it has carried out.
        endpoint: Where its launcher leads, if it ever has.
        has_folder: Whether its launcher knows the run's folder, and so finds a new head by itself.
        status: The launcher's, once it has ended and all its lines are reported. Negative for a signal.
        problem: Why the run must not go on.
    """

    actor: str
    host: str
    order: Order | None = None
    endpoint: str | None = None
    has_folder: bool = False
    status: int | None = None
    problem: str | None = None
    output: bytes = b""
    errors: bytes = b""
