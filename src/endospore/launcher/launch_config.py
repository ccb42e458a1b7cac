"""What to launch, and how."""

from __future__ import annotations

import contextlib
import hashlib
import os
import secrets
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from endospore.host import Binding
from endospore.recovery.protocol.policy import Policy

STDOUT, STDERR = 1, 2
LOOPBACK, EVERYWHERE = "127.0.0.1", "0.0.0.0"


@dataclass(frozen=True)
class Program:
    kind: Literal["script", "module", "executable"]
    target: str
    arguments: tuple[str, ...] = ()
    prelude: str | None = None  # A function, as `module:name`, that each worker calls before any import.

    def identity(self) -> str:
        """The command in words, equal on hosts that run the same: a script counts by content, not by path."""
        command = shlex.join([*["-m"] * (self.kind == "module"), Path(self.target).name, *self.arguments])
        digest = hashlib.sha256(os.fsencode(command))
        with contextlib.suppress(OSError):  # A script may be a folder.
            digest.update(Path(self.target).read_bytes() if self.kind == "script" else b"")
        return f"{command!r:.1000} (checksum {digest.hexdigest()[:16]})"


@dataclass(frozen=True, kw_only=True)
class OutputConfig:
    """`to_file` and `to_file_only` give each local rank's streams as a sum of `STDOUT` and `STDERR`."""

    log_dir: Path | None = None
    to_file: Mapping[int, int] = field(default_factory=dict)
    to_file_only: Mapping[int, int] = field(default_factory=dict)
    shown_ranks: frozenset[int] | None = None


@dataclass(frozen=True, kw_only=True)
class Rendezvous:
    """How the launchers of a run meet.

    Attributes:
        is_head: Whether this launcher leads, or None if it does when it can listen at the endpoint.
        local_address: Where the others reach this node. By default its address on the way to the head.
        join_timeout_s: How long to wait with too few nodes.
        last_call_s: How long to wait for more when there are enough.
        silence_s: After how long a silent node counts as lost.
        allocated_nodes: How many a scheduler has started, if no other will ever come. Then `node_rank`
            only orders them, and a run with too few left ends with the status that asks for a resume.
        rejoin_timeout_s: Takes the place of `join_timeout_s` once the nodes have met.
    """

    least_nodes: int = 1
    most_nodes: int = 1
    endpoint: tuple[str, int] = (LOOPBACK, 0)
    is_head: bool | None = True
    node_rank: int | None = None
    local_address: str | None = None
    join_timeout_s: float = 600.0
    last_call_s: float = 30.0
    silence_s: float = 15.0
    allocated_nodes: int | None = None
    rejoin_timeout_s: float | None = None

    @property
    def has_peers(self) -> bool:
        """Whether other launchers take part, if only to stand by."""
        return (self.allocated_nodes or self.most_nodes) > 1

    def patience_s(self, *, have_met: bool) -> float:
        """How long to wait for missing nodes."""
        return self.rejoin_timeout_s if have_met and self.rejoin_timeout_s else self.join_timeout_s


@dataclass(frozen=True, kw_only=True)
class LaunchConfig:
    program: Program
    workers: int = 1
    max_restarts: int = 100
    hang_timeout_s: float | None = None
    grace_s: float = 120.0
    spares: bool = True
    bindings: tuple[Binding, ...] = ()  # By local rank.
    policy: Policy | None = None
    rendezvous: Rendezvous = Rendezvous()
    token: bytes = field(default_factory=secrets.token_bytes, repr=False)
    run_id: str = "none"
    role: str = "default"
    poll_s: float = 0.1
    output: OutputConfig = OutputConfig()
    status_file: Path | None = None  # The head writes the run's status there.
    exporter: str | None = None  # A function, as `module:name`, that gets the job's folder once all is saved.
