"""What a worker learns from its environment, under plain Python, torchrun or our launcher."""

from __future__ import annotations

import os
from dataclasses import dataclass

import msgspec

from endospore.errors import UsageError

LAUNCH_VARIABLE, CHANNEL_VARIABLE = "ENDOSPORE_LAUNCH", "ENDOSPORE_CHANNEL"


class Launch(msgspec.Struct, frozen=True):
    """What `endospore run` hands its workers, as JSON in `LAUNCH_VARIABLE`."""

    #: The coordinator's port at `MASTER_ADDR`.
    port: int
    token: bytes
    #: Tells this worker from the others that have had its rank.
    incarnation: int
    #: For each local rank, the descriptor of the memory that outlives its workers.
    slot_files: list[int]
    #: With one node: where a job with no folder keeps its state while every worker restarts.
    scratch: str | None
    #: With several nodes: the descriptor of the placement, and how long another node may be silent.
    placement_file: int | None
    silence_s: float
    #: This spare runs the script ahead of a fault and has no incarnation yet. `folder` is then the job's.
    standby: bool = False
    folder: str | None = None
    #: `port` is that of this node's relay, on loopback.
    relayed: bool = False


@dataclass(frozen=True)
class Environment:
    rank: int
    size: int
    local_rank: int
    launch: Launch | None

    @classmethod
    def read(cls) -> Environment:
        rank, size = _number("RANK", 0), _number("WORLD_SIZE", 1)
        if rank >= size:
            raise UsageError(f"RANK is {rank}, but WORLD_SIZE is {size}.")
        if size > 1 and not {"RANK", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
            raise UsageError(
                f"WORLD_SIZE is {size}, but RANK, MASTER_ADDR or MASTER_PORT is not set. "
                "Start the script with `endospore run` or `torchrun`."
            )
        text = os.environ.get(LAUNCH_VARIABLE)
        return cls(
            rank, size, _number("LOCAL_RANK", 0), msgspec.json.decode(text, type=Launch) if text else None
        )


def await_activation() -> None:
    """Wait until the launcher gives this process new variables. If it never does, the process ends."""
    if not (packet := os.read(int(os.environ[CHANNEL_VARIABLE]), 1 << 16)):
        os._exit(0)
    os.environ.update(msgspec.msgpack.decode(packet))


def _number(name: str, default: int) -> int:
    text = os.environ.get(name, str(default)).strip()
    if not text.isdecimal():
        raise UsageError(f"{name} must be a whole number, not {text!r}.")
    return int(text)
