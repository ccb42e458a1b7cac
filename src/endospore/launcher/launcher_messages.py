"""What the head of a run and its nodes say to each other. The head is one of the nodes too."""

from __future__ import annotations

from endospore.recovery.hostmem.placement import Placement
from endospore.recovery.protocol.messages import Message

VERSION = 7


class Outcome(Message, frozen=True):
    """How a script ended, as its worker reports it. A worker that was killed or crashed reports none."""

    status: int
    problem: str = ""


class RunInfo(Message, frozen=True):
    """What every launcher knows of its run, so that any of them can find its head or become that.

    The head sends it to the nodes. They send it to a launcher that has started anew at the endpoint.
    """

    run: str
    folder: str | None = None  # Once it has a `HeadRecord`.
    restarts: int = 0
    paused: bool = False


# From a node.


class Join(Message, frozen=True):
    """Asks to take part in the run.

    Attributes:
        terms: What all launchers of a run must agree on.
        address: That of this node's `SlotServer`.
        head_address: Where this node reached the head.
        program: What it runs, as `Program.identity` gives it.
        survivors: If it has had ranks, the incarnation of each whose worker could go on under a new head.
    """

    node: str
    terms: str
    workers: int
    node_rank: int | None
    address: tuple[str, int]
    head_address: str = ""
    program: str = ""
    survivors: dict[int, int] | None = None


class Ended(Message, frozen=True):
    """A worker has ended with `status`, which is negative for a signal."""

    rank: int
    status: int
    outcome: Outcome | None


class Failed(Message, frozen=True):
    """A script has raised, or the node can start no more workers."""

    reason: str


class Cleared(Message, frozen=True):
    """The answer to `Clear`: this node has no worker left."""


class HoldingOutput(Message, frozen=True):
    """Whether this node's workers may be blocked on their output, which its console cannot take."""

    holding: bool


class Stop(Message, frozen=True):
    """This launcher was asked to stop."""


# From the head.


class HeadHello(Message, frozen=True):
    """The first message of a connection."""

    run: str


class Assignment(Message, frozen=True):
    """The placement has changed. A node that has just replaced a lost one fetches that one's slots."""

    placement: Placement
    head: str  # Its node's name, and its address.
    host: str
    store_port: int
    coordinator_port: int


class Start(Message, frozen=True):
    """Start a worker for a rank, from a spare if there is one."""

    rank: int
    incarnation: int
    restarts: int


class KillWorker(Message, frozen=True):
    """Have a rank's worker print its stacks, and kill it."""

    rank: int


class Clear(Message, frozen=True):
    """Kill every worker, after SIGTERM and `patience_s` if that is above 0."""

    patience_s: float
    unplaced: bool = False  # This node's ranks have gone to another.


class Training(Message, frozen=True):
    """Steps are being made. Fork spares now, when their imports delay nobody."""

    folder: str | None
    standby: bool  # Have spares run the script, up to its `job.standby()`.
    saves: bool  # The job has a folder. Only a script's first job names it here.


class JobClosed(Message, frozen=True):
    """The workers have left their job, and no longer look for a new head."""


class Stopping(Message, frozen=True):
    """The run was asked to stop. Hold up neither workers nor the exit for the console."""


class Remark(Message, frozen=True):
    """Show a line to the user."""

    text: str


class Finish(Message, frozen=True):
    """Exit with this status."""

    status: int


Report = RunInfo | Join | Ended | Failed | Cleared | HoldingOutput | Stop
Order = (
    RunInfo
    | HeadHello
    | Assignment
    | Start
    | KillWorker
    | Clear
    | Training
    | JobClosed
    | Stopping
    | Remark
    | Finish
)
