"""What workers and the coordinator say to each other."""

from __future__ import annotations

from typing import Literal, NamedTuple

from msgspec import Struct

from endospore.recovery.config import RecoveryConfig

RESUME_ME = 75
"""The exit status of a job that saved and stopped on request."""
NUMBERS_PER_HEAD = 1 << 32
"""Each head of a run counts generations and incarnations on from the next multiple of this."""


class Point(NamedTuple):
    """A boundary: a moment at which control is at the head of a loop over `job.steps` or `job.epochs`.

    It comes after `step` steps, and after `turn` other boundaries since the last of them.
    """

    step: int
    turn: int = 0

    def after_step(self) -> Point:
        return Point(self.step + 1)

    def after_turn(self) -> Point:
        return Point(self.step, self.turn + 1)


Command = Literal["pause", "resume", "save", "stop"]
FaultKind = Literal["death", "hang", "bad-step", "device", "collective", "corruption", "hardware"]
Source = Literal["live", "snapshot", "checkpoint", "setup"]
Purpose = Literal["ready", "hold", "gate", "leave", "call", "close"]
"""Why a rank votes: its state is restored; it is paused or stopping; its gradients are ready; it leaves a
boundary with no step; a `job.call` or `job.run` has returned; the job is closing."""


class LocalFault(Struct, frozen=True):
    """A fault that a rank ran into by itself."""

    kind: FaultKind
    detail: str


class Message(Struct, frozen=True, tag=True, omit_defaults=True):
    pass


# From a worker.


class Hello(Message, frozen=True):
    """A `Job` was opened. `ordinal` counts the jobs this process has opened before."""

    rank: int
    ordinal: int
    pid: int
    folder: str | None
    save_every: int | None
    config: RecoveryConfig
    incarnation: int = 0
    #: The script does not know of the job, so its code outside steps may take any time that nobody waits for.
    attached: bool = False


class Opened(Message, frozen=True):
    """Rank 0 holds the lock on the run's folder."""

    folder: str | None


class Standby(Message, frozen=True):
    """The script has a point up to which spares may run it."""


class Vote(Message, frozen=True):
    """This rank has come unharmed from the boundary `point`, and waits for `Proceed`.

    A vote for "call" or "close" names the boundary that would come next.
    """

    generation: int
    point: Point
    purpose: Purpose
    metrics: dict[str, float] = {}
    fingerprint: int = 0  # Of its bulk state at the boundary.
    parts: dict[str, int] = {}  # In an audit, the checksum of each object.
    synced: bool = False  # In an audit: DDP averaged the gradients of the last step.
    snapshot: Point | None = None  # Its last snapshot, if that is whole, and on the buddy node too.
    sealing: bool = False  # Its last snapshot is on its way to that.
    snapshot_s: float = 0.0  # What a snapshot would cost it, and what its last audit did.
    audit_s: float = 0.0
    offers: Point | None = None  # The last chance to save this boundary: order that first if it is unsaved.
    save: bool = False  # The script asks for a checkpoint.
    stop: bool = False
    # With "gate":
    bad: bool = False  # Its loss or gradients are not finite. Its `Halt` will say which.
    in_flight: bool = False  # A collective is unfinished, so a discard has to cut the connections.
    # With "ready":
    host: int = 0  # Ranks that give the same number can read each other's snapshots.
    replica: int = 0  # The lowest rank that had the same bulk state, as its record says.
    inexact: str = ""  # Why the run may differ from an undisturbed one. A replay may add to it later.


class Finished(Message, frozen=True):
    """The `with` block of `step` has ended, with its update made. There is no answer."""

    generation: int
    step: int
    metrics: dict[str, float] = {}
    work_s: float = 0.0  # Time in the step that was not spent waiting for peers.


class IdleGroup(NamedTuple):
    """A process group that is still connected, with every operation that this rank issued on it finished."""

    name: str
    generation: int  # In which it was connected.
    size: int
    collectives: int
    unreceived: int  # Sends less receives.


class Halt(Message, frozen=True):
    """This rank waits for a `RankPlan`, and says what it holds."""

    generation: int
    at: Point | None = None  # Its live bulk state is, untouched, that of this boundary.
    records: tuple[tuple[Point, int], ...] = ()  # Each with the fingerprint of the bulk state it goes with.
    snapshots: tuple[Point, ...] = ()
    checkpoint: int = 0
    highest: int = 0  # As in `RankPlan`, for a coordinator that has taken over.
    completed: int = 0  # As in `RankPlan`, as far as this process knows.
    fresh: bool = False  # It ran the set-up together with the others, and has not trained.
    failed: bool = False  # Its collectives are muted, so the others must be interrupted.
    idle: tuple[IdleGroup, ...] = ()
    #: "reconnect": the code after a discarded step needs the peers. "restart": only a fresh process can go
    #: on. "exit": the script has raised an error.
    needs: Literal["state", "reconnect", "restart", "exit"] = "state"
    fault: LocalFault | None = None
    changed_variables: bool = False  # The discarded work changed variables of the script's.
    detail: str = ""


class Heartbeat(Message, frozen=True):
    """A sign of life from a background thread, with what the main thread is doing."""

    generation: int
    toward: Point | None = None  # The boundary of the step whose gate it has yet to reach.
    allowed_s: float | None = None  # Set when the work at hand is not bound by the hang timeout.
    waiting: bool = False  # For peers, in a collective.
    collectives: int = 0
    stop: bool = False
    trace: bytes = b""  # Its latest collectives, sent once when it has stopped issuing any.


class SaveDone(Message, frozen=True):
    point: Point
    stall_s: float


class Salvaged(Message, frozen=True):
    """The answer to `Salvage`: the step that is now in a checkpoint, or why none is."""

    step: int = 0
    problem: str = ""


# From the coordinator.


class Welcome(Message, frozen=True):
    """With `replay`, the others are past the set-up: take its collectives' results from the log."""

    generation: int
    replay: bool
    folder: str | None = None  # The one that rank 0 first named.


class Orders(Struct, frozen=True, omit_defaults=True):
    """What every rank does at a boundary."""

    save: bool = False
    snapshot: bool = False
    audit: bool = False  # Fingerprint every byte of the bulk state, and not a sample.
    hold: bool = False  # Finish any save, then vote for further orders.
    exit: bool = False
    skips: int = 0  # Steps' worth of batches to pass over.


class Replicas(Struct, frozen=True):
    """The ranks whose bulk state has always equalled this rank's: the lowest, and those on its host."""

    lowest: int
    on_host: tuple[int, ...]


class Proceed(Message, frozen=True):
    """Every rank voted alike.

    `orders` are for the next boundary after "gate" and "leave", and for the present one after "ready" and
    "hold". With `save_first`, save the boundary that was offered and vote again.
    """

    orders: Orders = Orders()
    kept: Point | None = None  # The newest snapshot that every rank holds, which must not be overwritten.
    save_first: bool = False
    replicas: Replicas | None = None  # Sent when they have changed.


class Interrupt(Message, frozen=True):
    """The generation is over. Groups with one of the `lost` ranks will not be kept."""

    generation: int
    lost: tuple[int, ...] = ()


class Reject(Message, frozen=True):
    """Every rank has reached the gate, and the step is bad. Discard it, and stay connected."""


class RankPlan(Message, frozen=True):
    """Return to the boundary `point`, with bulk state from `source`. With no source, only reconnect.

    Of a checkpoint, only the step is known. If `generation` is the present one, all connections stay.
    """

    generation: int
    source: Source | None
    point: Point = Point(0)
    donor: int | None = None
    receivers: tuple[int, ...] = ()
    replay: bool = False  # As in `Welcome`, for the code that leads from here to the boundary.
    keep_variables: bool = False  # Run the step again with the variables as it left them.
    highest: int = 0  # The highest step that has ever committed on any rank.
    completed: int = 0  # The highest after which this rank has ever come to the loop's head again.
    keep_groups: tuple[int, ...] = ()  # Those that stay connected, as places in its `Halt.idle`.


class Salvage(Message, frozen=True):
    """Write a last-breath checkpoint: of the live state at `point` with `writers`, or else of snapshots."""

    writers: tuple[int, ...]
    point: Point | None


class Dismiss(Message, frozen=True):
    """The job cannot go on."""

    reason: str


FromWorker = Hello | Opened | Standby | Vote | Finished | Halt | Heartbeat | SaveDone | Salvaged
FromCoordinator = Welcome | Proceed | Reject | Interrupt | RankPlan | Salvage | Dismiss
