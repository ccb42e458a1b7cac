"""This host's workers. A node starts and kills them as the head says, and reports how they end."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
import signal
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import msgspec
from msgspec.structs import replace

from endospore.errors import EndosporeError, RecoveryError
from endospore.host import binding
from endospore.launcher import launcher_messages as m
from endospore.launcher import linux, output
from endospore.launcher.console import Console
from endospore.launcher.fork_protocol import DUMP_ALL_SIGNAL, DUMP_MAIN_SIGNAL, LastBreathOrder
from endospore.launcher.last_breath import SnapshotSaver, saver_of
from endospore.launcher.launch_config import EVERYWHERE, STDERR, STDOUT, LaunchConfig
from endospore.launcher.processes import ForkServer, WorkerProcess
from endospore.launcher.remote_writers import save_on_nodes, serve_writer
from endospore.launcher.spares import Spares
from endospore.recovery.hostmem.mirror import copy_differences
from endospore.recovery.hostmem.placement import Placement, SharedPlacement
from endospore.recovery.hostmem.slot_server import SlotClient, SlotServer
from endospore.recovery.hostmem.slots import MemorySlots, new_memory
from endospore.recovery.rpc.environment import LAUNCH_VARIABLE, Launch
from endospore.recovery.rpc.event_loop import EventLoop
from endospore.recovery.rpc.relay import Relay

_DUMP_S = 0.3  # For a hung worker to print its stacks.
_KILL_TIMEOUT_S = 60.0


class Node:
    """Owns this host's workers, which it keeps by their local rank.

    Attributes:
        report: Where reports go.
        folder: The job's, once it has made a step.
        slot_files: For each local rank, the memory that outlives its workers.
        address: Where other nodes reach this one.
        lost_at: When it lost its last head, until the next has given it ranks.
        silent_s: How long that head had been silent by then.
    """

    def __init__(
        self, config: LaunchConfig, loop: EventLoop, stack: contextlib.ExitStack, console: Console
    ) -> None:
        self.report: Callable[[m.Report], object] = lambda report: None
        self.folder: str | None = None
        self.placement = Placement()
        self._config, self._loop, self._stack, self._console = config, loop, stack, console
        self.name, self.address = secrets.token_hex(8), ""
        self.info = m.RunInfo(secrets.token_hex(8))
        self.is_stopping = False
        self.lost_at: float | None = None
        self.silent_s = 0.0
        self._index, self._first_rank = 0, 0
        self._assignment: m.Assignment | None = None
        self._slot_server: SlotServer | None = None
        self._relay: Relay | None = None  # A head that starts alone needs none.
        self._workers: dict[int, WorkerProcess] = {}
        self._starts: dict[int, m.Start] = {}
        self._survivors: set[int] = set()  # They have trained, and so can go on under a new head.
        self._spares = Spares(loop, self._fork)
        self._streams: dict[WorkerProcess, list[output.Stream]] = {}
        self._held: set[output.Stream] = set()  # Not read for now, since the console is full.
        self._clearing: m.Clear | None = None
        self._has_unsavable_steps = False  # They are lost if the ranks are dealt out anew.

        self._placement_file, *self.slot_files = memories = [new_memory() for _ in range(1 + config.workers)]
        for descriptor in memories:
            stack.callback(os.close, descriptor)
        parent = "/dev/shm" if os.access("/dev/shm", os.W_OK) else tempfile.gettempdir()
        self._scratch = f"{parent}/endospore-{secrets.token_hex(8)}"
        self._fork_server = ForkServer(_shared_environment(config), self._scratch, memories)
        stack.callback(shutil.rmtree, self._scratch, ignore_errors=True)
        stack.callback(self._fork_server.close)
        Path(self._scratch).mkdir(0o700)
        loop.watch(self._fork_server.socket, self._hear_fork_server)

    @property
    def is_idle(self) -> bool:
        return not self._workers

    @property
    def is_clearing(self) -> bool:
        return self._clearing is not None

    @property
    def has_ranks(self) -> bool:
        return self._assignment is not None

    @property
    def head_is_lost(self) -> bool:
        return self.lost_at is not None

    def make_join(self, address: str, *, head_address: str = "") -> m.Join:
        """The request to join. Slots are served at the first `address` that is given, under every head."""
        config, rendezvous = self._config, self._config.rendezvous
        self.address = address if self.address in ("", EVERYWHERE) else self.address
        if rendezvous.has_peers and not self._slot_server:
            self._slot_server = SlotServer(
                self.name,
                address,
                config.token,
                self.slot_files,
                timeout_s=rendezvous.silence_s,
                on_handover=partial(serve_writer, silence_s=rendezvous.silence_s),
            )
            self._stack.callback(self._slot_server.close)
        terms = (
            f"--rdzv-id {config.run_id!r}, --nnodes {rendezvous.least_nodes}:{rendezvous.most_nodes} "
            f"and version {m.VERSION} of the protocol"
        )
        port = self._slot_server.port if self._slot_server else 0
        starts = (self._starts[local] for local in self._survivors)
        return m.Join(
            self.name,
            terms,
            config.workers,
            rendezvous.node_rank,
            (self.address, port),
            head_address,
            config.program.identity(),
            {start.rank: start.incarnation for start in starts} if self.has_ranks else None,
        )

    def obey(self, order: m.Order) -> None:
        match order:
            case m.RunInfo():
                self.info = order
            case m.Assignment():
                self._place(order)
            case m.Start():
                self._start(order)
            case m.KillWorker(rank) if worker := self._workers.get(rank - self._first_rank):
                worker.evicted = True
                worker.signal(DUMP_MAIN_SIGNAL)
                worker.signal(signal.SIGCONT)
                self._loop.after(_DUMP_S / 2, partial(worker.signal, DUMP_ALL_SIGNAL))
                self._loop.after(_DUMP_S, partial(worker.signal, signal.SIGKILL))
            case m.Clear():
                self._assignment = None if order.unplaced else self._assignment
                self._survivors.clear()
                self._clear(order)
                if order.unplaced:
                    self.cancel_last_breath()
            case m.Training(folder, standby, saves):
                self.folder, self._survivors = folder, set(self._workers if folder else ())
                self._order_last_breath()
                self._note_saving(saves=saves)
                for local in self._workers if self._config.spares else ():
                    self._spares.renew(local, self._variables(None) if standby else None)
            case m.JobClosed():
                self._survivors.clear()
                self.cancel_last_breath()
            case m.Stopping():
                self.is_stopping = True
                self._console.hurry()
            case m.Remark(text):
                output.remark(text)
            case m.Finish(status):
                self._loop.finish(status)

    def review(self) -> None:
        """Read held streams again once the console has room. The main loop calls this in each turn."""
        for stream in [stream for stream in self._held if not self._must_hold(stream)]:
            self._release(stream)
            self._loop.watch(stream.descriptor, partial(self._pump, stream))

    def mark_head_lost(self, silent_s: float = 0.0) -> None:
        """Kill the workers that cannot go on, and have readers of the head's slots go to its buddy."""
        self.lost_at, self.silent_s = time.monotonic(), silent_s
        if self.address == EVERYWHERE and self.has_ranks:
            self.address = self.placement.nodes[self._index].address[0]
        if self._relay:
            self._relay.close()
        self._clear(m.Clear(patience_s=0))
        if self._assignment and (head := self._assignment.head) != self.name:
            nodes = (replace(slot, node=None) if slot.node == head else slot for slot in self.placement.nodes)
            self.placement = replace(self.placement, nodes=tuple(nodes))
            SharedPlacement(self._placement_file).post(self.placement)

    # The last breath.

    def saver(self, placement: Placement) -> SnapshotSaver:
        """What saves the snapshots of a placement's ranks, from wherever they are."""
        if [slot.node for slot in placement.nodes] == [self.name]:
            return saver_of(self.slot_files)
        config = self._config
        return partial(save_on_nodes, placement, config.token, timeout_s=config.rendezvous.silence_s)

    def cancel_last_breath(self) -> None:
        """Have the fork server save nothing when this launcher goes."""
        self._fork_server.post(None)

    def _order_last_breath(self) -> None:
        """Have the fork server save if this launcher dies, unless other nodes have copies and can go on."""
        config, folder = self._config, self.folder if len(self.placement.nodes) == 1 else None
        order = folder and LastBreathOrder(
            config.program, folder, self.slot_files, config.grace_s, config.exporter
        )
        self._fork_server.post(order or None)

    def _note_saving(self, *, saves: bool) -> None:
        if not (saves or self._has_unsavable_steps) and len(self.placement.nodes) > 1:
            output.remark(
                "this job has no folder, so it would start from the beginning if it shrank or lost its head. "
                "Give `Job` a folder that all nodes share."
            )
        self._has_unsavable_steps = not saves

    # The placement.

    def _place(self, assignment: m.Assignment) -> None:
        placement, before = assignment.placement, self._assignment
        index = [slot.node for slot in placement.nodes].index(self.name)
        is_new = before is None or (before.placement.version, self._index) != (placement.version, index)
        self._assignment, self.placement, self._index = assignment, placement, index
        self._first_rank = placement.nodes[index].first_rank
        SharedPlacement(self._placement_file).post(placement)
        if self._slot_server:
            self._slot_server.follow(placement, empty=is_new)
        if is_new:
            self.cancel_last_breath()
            if self._has_unsavable_steps:
                output.remark(
                    "the job starts from the beginning: the nodes have changed, and it has no folder"
                )
            self._has_unsavable_steps = False
            self._spares.discard(idle_too=True)  # Their ranks are in their environment.
        if is_new and len(placement.nodes) > 1:
            self._fetch_slots()
        if before is None or self.head_is_lost:
            self._connect_workers(assignment)

    def _connect_workers(self, assignment: m.Assignment) -> None:
        """Open the way to a new head's coordinator, and tell the survivors of it."""
        config, self.lost_at = self._config, None
        if self._relay:
            self._relay.close()
        self._relay = None
        if assignment.head != self.name or len(assignment.placement.nodes) > 1:
            coordinator, silence_s = (
                (assignment.host, assignment.coordinator_port),
                config.rendezvous.silence_s,
            )
            self._relay = Relay(coordinator, config.token, config.workers, silence_s=silence_s)
            self._stack.callback(self._relay.close)
        for local in self._survivors:
            self._workers[local].activate(self._variables(self._starts[local]))

    def _fetch_slots(self) -> None:
        """Copy this node's slots from its buddy. If that fails, the job goes back to a checkpoint."""
        buddy, config = self.placement.buddy(self._first_rank), self._config
        with contextlib.suppress(OSError, RecoveryError):
            for rank, descriptor in enumerate(self.slot_files if buddy.node else (), self._first_rank):
                copy = SlotClient(buddy.address, config.token, rank, timeout_s=config.rendezvous.silence_s)
                with contextlib.closing(copy):
                    copy_differences(copy, MemorySlots(descriptor))

    # Workers.

    def _fork(self, local: int) -> WorkerProcess:
        placement, bindings = self.placement, self._config.bindings
        environment = {
            **(binding.environment_for(bindings[local]) if bindings else {}),
            **self._interface_variables(),
            **dict.fromkeys(("RANK", "ROLE_RANK"), self._first_rank + local),
            **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), placement.size),
            "LOCAL_RANK": local,
            "GROUP_RANK": self._index,
            "GROUP_WORLD_SIZE": len(placement.nodes),
            **self._store_variables(),
        }
        return self._fork_server.fork(
            local, self._config.program, {k: str(v) for k, v in environment.items()}
        )

    def _store_variables(self) -> dict[str, str]:
        assert self._assignment is not None
        return {"MASTER_ADDR": self._assignment.host, "MASTER_PORT": str(self._assignment.store_port)}

    def _interface_variables(self) -> dict[str, str]:
        """Name gloo's interface. Left alone it listens at the host's name, often out of reach."""
        interface = linux.interface_of(self.placement.nodes[self._index].address[0])
        names = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME") if interface == "lo" else ("GLOO_SOCKET_IFNAME",)
        return {name: interface for name in names if interface and name not in os.environ}

    def _start(self, start: m.Start) -> None:
        local = start.rank - self._first_rank
        worker = self._workers[local] = self._spares.take(local)
        self._starts[local] = start
        self._attach(worker)
        worker.activate(self._variables(start))

    def _variables(self, start: m.Start | None) -> dict[str, str]:
        """What activates a worker, or with no `start`, has a spare stand by."""
        assert self._assignment is not None
        alone = len(self.placement.nodes) == 1
        launch = Launch(
            port=self._relay.port if self._relay else self._assignment.coordinator_port,
            token=self._config.token,
            incarnation=start.incarnation if start else 0,
            slot_files=self.slot_files,
            scratch=self._scratch if alone else None,
            placement_file=None if alone else self._placement_file,
            silence_s=self._config.rendezvous.silence_s,
            standby=start is None,
            folder=self.folder,
            relayed=self._relay is not None,
        )
        return {
            **self._store_variables(),
            "TORCHELASTIC_RESTART_COUNT": str(start.restarts if start else 1),
            LAUNCH_VARIABLE: msgspec.json.encode(launch).decode(),
        }

    def _attach(self, worker: WorkerProcess) -> None:
        rank, pairs = self._first_rank + worker.local_rank, zip(worker.streams, (STDOUT, STDERR), strict=True)
        self._streams[worker] = [
            output.Stream(fd, rank, worker.local_rank, which, self._config.output, self._console)
            for fd, which in pairs
        ]
        for stream in self._streams[worker]:
            self._loop.watch(stream.descriptor, partial(self._pump, stream))
        self._loop.watch(worker.channel, partial(self._hear_worker, worker))

    def _detach(self, worker: WorkerProcess) -> None:
        streams = self._streams.pop(worker)
        for stream in streams:
            self._loop.ignore(stream.descriptor)
            self._release(stream)
            stream.close()
        if output.is_crash(worker.status) and not worker.evicted:  # Printing its stacks can crash it.
            streams[-1].show_crash_report()
            output.remark(
                f"rank {self._first_rank + worker.local_rank} {output.describe_end(worker.status or 0)}"
            )
        self._loop.ignore(worker.channel)
        worker.channel.close()

    def _pump(self, stream: output.Stream) -> None:
        if self._must_hold(stream):
            self._loop.ignore(stream.descriptor)
            if not self._held:
                self.report(m.HoldingOutput(holding=True))
            self._held.add(stream)
        elif not stream.pump():
            self._loop.ignore(stream.descriptor)

    def _must_hold(self, stream: output.Stream) -> bool:
        is_ending = self._console.is_hurried or self.head_is_lost
        return stream.outlet is not None and stream.outlet.is_full and not is_ending

    def _release(self, stream: output.Stream) -> None:
        if self._held == {stream}:
            self.report(m.HoldingOutput(holding=False))
        self._held.discard(stream)

    def _hear_worker(self, worker: WorkerProcess) -> None:
        if not worker.read_outcome():
            self._loop.ignore(worker.channel)
        if worker.outcome and worker.outcome.problem:
            self.report(m.Failed(f"rank {self._first_rank + worker.local_rank} {worker.outcome.problem}"))

    def _hear_fork_server(self) -> None:
        try:
            worker = self._fork_server.hear()
        except EndosporeError as error:
            self._loop.ignore(self._fork_server.socket)
            self.report(m.Failed(str(error)))
            self._survivors.clear()
            self._forget_workers()
            return
        if worker.status is not None and self._workers.get(worker.local_rank) is worker:
            del self._workers[worker.local_rank]
            self._survivors.discard(worker.local_rank)
            worker.read_outcome()
            self._detach(worker)
            if self._relay:
                self._relay.flush()
            self.report(m.Ended(self._first_rank + worker.local_rank, worker.status, worker.outcome))
            self._report_if_clear()
        elif worker.status is not None:
            self._spares.note_end(worker)

    # Killing them all.

    def _doomed(self) -> list[WorkerProcess]:
        return [worker for local, worker in self._workers.items() if local not in self._survivors]

    def _clear(self, order: m.Clear) -> None:
        """Kill all but the survivors."""

        def unless_done(task: Callable[[], object]) -> Callable[[], object]:
            return lambda: self._clearing is order and task()

        def kill() -> None:
            for worker in self._doomed():
                worker.signal(signal.SIGKILL)

        self._clearing = order
        self._spares.discard(idle_too=False)  # The next workers make the set-up together.
        if order.patience_s:
            for worker in self._doomed():
                if not worker.outcome:
                    worker.signal(signal.SIGTERM)
            self._loop.after(order.patience_s, unless_done(kill))
        else:
            kill()
        self._loop.after(order.patience_s + _KILL_TIMEOUT_S, unless_done(self._forget_workers))
        self._report_if_clear()

    def _forget_workers(self) -> None:
        for worker in self._doomed():
            self._detach(self._workers.pop(worker.local_rank))
        self._report_if_clear()

    def _report_if_clear(self) -> None:
        if self._clearing and not self._doomed():
            self._clearing = None
            self.report(m.Cleared())


def _shared_environment(config: LaunchConfig) -> dict[str, str]:
    return {
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1",
        "TORCHINDUCTOR_USE_STATIC_CUDA_LAUNCHER": "0",  # Read on import. See `pytorch/comm/nccl.py`.
        **({"OMP_NUM_THREADS": "1"} if config.workers > 1 else {}),
        **os.environ,
        "LOCAL_WORLD_SIZE": str(config.workers),
        "ROLE_NAME": config.role,
        "TORCHELASTIC_MAX_RESTARTS": str(config.max_restarts),
        "TORCHELASTIC_RUN_ID": config.run_id,
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }
