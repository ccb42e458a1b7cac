"""What `srun` tells a launcher of its step, and how the tasks on one node become one launcher."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import signal
import socket
import struct
import subprocess
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec

from endospore.errors import EndosporeError, UsageError

_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # From here on they are Slurm's own: a batch script, or salloc's shell.
_FIRST_PORT, _PORTS = 20000, 8999  # Below torchrun's, and below those that the kernel hands out.
_MOST_NODES = 100_000
_MEETING_S = 600.0
_SCONTROL_S = 60.0
_DEVICE_VARIABLES = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


@dataclass(frozen=True, kw_only=True)
class SlurmStep:
    """The job step that this process is a task of.

    Attributes:
        restarts: How often the job has been requeued.
        index: This node's place among `nodes`.
        tasks, local_tasks: How many the step has, in all and on this node.
        local_task: This one's place on its node.
    """

    job: int
    step: int
    restarts: int
    nodes: tuple[str, ...]
    index: int
    tasks: int
    local_tasks: int
    local_task: int

    @property
    def run_id(self) -> str:
        return f"slurm-{self.job}.{self.step}"

    @property
    def port(self) -> int:
        """The head's port. It changes with a requeue, so that a leftover launcher finds no new ones."""
        return _FIRST_PORT + (self.job * 101 + self.step + self.restarts * 4001) % _PORTS

    @property
    def workers(self) -> int:
        """This node's workers: one for each task if there are more tasks than nodes, else for each GPU."""
        if self.tasks > len(self.nodes):
            return self.local_tasks
        gpus = _number("SLURM_GPUS_ON_NODE", default=len(_items("SLURM_STEP_GPUS")))
        return max(1, min([gpus, *(len(_items(name)) for name in _DEVICE_VARIABLES if name in os.environ)]))

    def head_address(self) -> str:
        """The first node's name if it resolves, else its address from `scontrol`. Raises `UsageError`."""
        name = self.nodes[0]
        with contextlib.suppress(OSError):
            socket.getaddrinfo(name, None)
            return name
        try:
            command = ["scontrol", "show", "node", name]
            shown = subprocess.run(command, capture_output=True, text=True, timeout=_SCONTROL_S)
            if found := re.search(r"\bNodeAddr=(\S+)", shown.stdout):
                return found[1]
            problem = (shown.stderr or shown.stdout).strip()
        except (OSError, subprocess.TimeoutExpired) as error:
            problem = str(error)
        raise UsageError(
            f"the step's first node, {name}, is no known host, and scontrol gives no address: {problem}. "
            "Name that node with --master-addr."
        )


def current_step() -> SlurmStep | None:
    """The step if `srun` started this process. None in a batch script or an interactive shell."""
    if "SLURM_STEP_NODELIST" not in os.environ or _is_in_shell():
        return None
    nodes, name = expand_nodes(os.environ["SLURM_STEP_NODELIST"]), os.environ.get("SLURMD_NODENAME")
    step = _number("SLURM_STEP_ID", default=_FIRST_SPECIAL_STEP)
    if step >= _FIRST_SPECIAL_STEP or (name and name not in nodes) or _is_in_batch_script():
        return None
    return SlurmStep(
        job=_number("SLURM_JOB_ID"),
        step=step,
        restarts=_number("SLURM_RESTART_COUNT", default=0),
        nodes=nodes,
        index=nodes.index(name) if name else _number("SLURM_NODEID"),
        tasks=_number("SLURM_STEP_NUM_TASKS", default=len(nodes)),
        local_tasks=len(_items("SLURM_GTIDS")) or 1,
        local_task=_number("SLURM_LOCALID", default=0),
    )


def _is_in_batch_script() -> bool:
    """Whether a batch script started this process, by the title of its slurmstepd.

    Its variables cannot tell, since it inherits those of a step that it was submitted from.
    """
    with contextlib.suppress(OSError):
        status = Path(f"/proc/{_number('SLURM_TASK_PID', default=0)}/stat").read_bytes()
        parent = int(status.rpartition(b") ")[2].split()[1])
        title = Path(f"/proc/{parent}/cmdline").read_bytes()
        return re.match(rb"slurmstepd: \[\d+\.batch", title) is not None
    return False


def _is_in_shell() -> bool:
    """Whether this command was typed under `srun --pty bash`, and so runs on one node alone."""
    if "SLURM_PTY_PORT" not in os.environ or os.environ.get("SLURM_TASK_PID") == str(os.getpid()):
        return False
    with contextlib.suppress(OSError):  # With no terminal, the variable is only inherited from such a shell.
        os.close(os.open("/dev/tty", os.O_RDONLY))
        return True
    return False


def expand_nodes(text: str) -> tuple[str, ...]:
    """The names in a list such as `a7,gpu[08-11,15],rack[1-2]n[1-4]`."""
    part = r"(?:[^\[\],\s]|\[\d{1,18}(?:-\d{1,18})?(?:,\d{1,18}(?:-\d{1,18})?)*\])+"
    if not re.fullmatch(f"{part}(?:,{part})*", text, re.ASCII):
        raise UsageError(f"SLURM_STEP_NODELIST is no list of nodes: {text!r:.200}")
    names = itertools.chain.from_iterable(map(_expand, re.findall(part, text)))
    if not 0 < len(nodes := tuple(itertools.islice(names, _MOST_NODES + 1))) <= _MOST_NODES:
        raise UsageError(f"SLURM_STEP_NODELIST must name 1 to {_MOST_NODES:,} nodes: {text!r:.200}")
    return nodes


def _expand(pattern: str) -> Iterator[str]:
    prefix, bracket, rest = pattern.partition("[")
    if not bracket:
        yield prefix
        return
    spans, _, rest = rest.partition("]")
    for first, _, last in (span.partition("-") for span in spans.split(",")):
        if int(last or first) < int(first):
            raise UsageError(f"SLURM_STEP_NODELIST has a range that runs backwards: {first}-{last}")
        for number in range(int(first), int(last or first) + 1):
            yield from (f"{prefix}{number:0{len(first)}}{ending}" for ending in _expand(rest))


def _items(name: str) -> list[str]:
    return [item for item in os.environ.get(name, "").split(",") if item]


def _number(name: str, *, default: int | None = None) -> int:
    if not (text := os.environ.get(name, "").strip()) and default is not None:
        return default
    if not text.isdecimal():
        raise UsageError(f"{name} must be a whole number, not {text!r}. To ignore Slurm, pass --standalone.")
    return int(text)


# Several tasks on a node. The first is the launcher, and its workers use what Slurm gave to all of them.


class _TaskResources(msgspec.Struct, frozen=True):
    """What Slurm has bound a task to. `gpus` are the node's numbers, and `devices` those that it sees."""

    task: int
    cpus: set[int]
    gpus: list[str]
    devices: dict[str, list[str]]

    @classmethod
    def own(cls, step: SlurmStep) -> _TaskResources:
        devices = {name: _items(name) for name in _DEVICE_VARIABLES if name in os.environ}
        return cls(step.local_task, os.sched_getaffinity(0), _items("SLURM_STEP_GPUS"), devices)


def lend_to_launcher(step: SlurmStep) -> None:
    """Hand this task's CPUs and GPUs to the node's first task, and return when that one has ended.

    To end sooner would start Slurm's `WaitTime`, after which it kills the step.
    """
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)  # The launcher gets them too, and needs time to save.
    deadline = time.monotonic() + _MEETING_S
    with socket.socket(socket.AF_UNIX) as channel:
        while channel.connect_ex(_meeting_place(step)):
            if time.monotonic() > deadline:
                raise EndosporeError(f"this node's first task started no launcher in {_MEETING_S:g} s.")
            time.sleep(0.05)
        if not _is_same_user(channel):
            raise EndosporeError("another user's process poses as this node's launcher.")
        with contextlib.suppress(ConnectionError):
            channel.sendall(msgspec.json.encode(_TaskResources.own(step)) + b"\n")
            channel.recv(1)


def borrow_from_tasks(step: SlurmStep) -> None:
    """Give this process the CPUs and GPUs of all tasks on its node. They wait until it ends."""
    if step.local_tasks == 1:
        return
    shares = [_TaskResources.own(step)]
    try:
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(_meeting_place(step))
            listener.listen(step.local_tasks)
            listener.settimeout(_MEETING_S)
            while len(shares) < step.local_tasks:
                with listener.accept()[0] as channel, channel.makefile("rb") as lines:
                    if _is_same_user(channel):
                        channel.settimeout(_MEETING_S)
                        shares.append(msgspec.json.decode(lines.readline(), type=_TaskResources))
                        os.dup(channel.fileno())  # It closes with this process.
    except (OSError, msgspec.DecodeError) as error:
        raise EndosporeError(
            f"only {len(shares)} of this node's {step.local_tasks} tasks have met ({error}). "
            "Each must run the same command. Or start one task on each node, with --ntasks-per-node=1."
        ) from error
    shares.sort(key=lambda share: share.task)
    os.sched_setaffinity(0, set[int]().union(*(share.cpus for share in shares)))
    gpus = {gpu for share in shares for gpu in share.gpus}
    for name in shares[0].devices:
        devices = dict.fromkeys(device for share in shares for device in share.devices.get(name, ()))
        if len(shares[0].gpus) < len(gpus) > len(devices):  # Each task counts from 0, in a cgroup of its own.
            raise UsageError(
                "Slurm confines each task to its own GPUs, so the node's launcher cannot reach them all. "
                "Pass --gpu-bind=none to srun, or ask with --gpus-per-node in place of --gpus-per-task."
            )
        os.environ[name] = ",".join(devices)


def _meeting_place(step: SlurmStep) -> str:
    return f"\0endospore-{step.run_id}-{step.restarts}-{step.index}"


def _is_same_user(channel: socket.socket) -> bool:
    _, user, _ = struct.unpack("3i", channel.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return bool(user == os.getuid())
