"""Running the tests on each CPU and GPU."""

from __future__ import annotations

import functools
import math
import os
import re
import socket
import tempfile
import threading
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist

from endospore.api.live import current_save_group
from endospore.diagnostics.doctor import compute, counters, disk, links, memtest
from endospore.diagnostics.doctor.health import Check, Faulty, Health, run_check
from endospore.errors import RankTimeoutError, UsageError
from endospore.host.topology import read_text
from endospore.pytorch.comm.collectives import training_device

LOCAL_CHECKS = ("compute", "memory", "counters", "disk", "shared-memory")
CHECKS = (*LOCAL_CHECKS, "links")

_MINDSPORE_CHECKS = {"aic": ("compute", "memory"), "hccs": ("links",)}
_DEVICE_SHARE = 0.8  # Of the time. The rest is for files and links.
_CPU_BYTES_A_SECOND = 64 << 20
_HOST_BYTES_A_SECOND = 1 << 30
_GPU_BYTES_A_SECOND = 16 << 30
_SHARED_MEMORY = Path("/dev/shm")

_threads_lock = threading.Lock()


def stress_detect(
    *checks: str,
    seconds: float = 10.0,
    devices: Sequence[str | torch.device] | None = None,
    folder: str | os.PathLike[str] | None = None,
    timeout_s: float = 120.0,
) -> Health:
    """Test the hardware. This draws from no global generator, so it can run in the midst of training.

    Args:
        checks: Some of "compute", "memory", "counters", "disk", "shared-memory" and "links", or MindSpore's
            "aic" and "hccs". By default all but "links". With "links" every rank must make the call, in a
            job by way of `job.call`, and each gets the results of all.
        seconds: About how long to take.
        devices: As "cpu", "cpu:3", "cuda" or "cuda:1". By default each CPU that this thread may use, and
            each GPU, or in a process group this rank's.
        folder: Whose disk to test. By default that of temporary files.
        timeout_s: How long a device or another rank may keep the test waiting.
    """
    wanted = choose_checks(checks or LOCAL_CHECKS)
    for name, value in (("seconds", seconds), ("timeout_s", timeout_s)):
        if not (isinstance(value, int | float) and 0 < value < math.inf):
            raise UsageError(f"{name} must be a number above 0, not {value!r}.")
    units = _units(devices)
    found = _test_devices(units, wanted, _DEVICE_SHARE * seconds, timeout_s)
    if "counters" in wanted:
        found += _counters(units)
    if "disk" in wanted:
        place = Path(tempfile.gettempdir() if folder is None else folder)
        found.append(run_check("disk", str(place), lambda: disk.check_folder(place)))
    if "shared-memory" in wanted and _SHARED_MEMORY.is_dir():
        found.append(
            run_check("shared-memory", str(_SHARED_MEMORY), lambda: disk.check_folder(_SHARED_MEMORY))
        )
    return Health(tuple(_with_links(found, timeout_s) if "links" in wanted else found))


def choose_checks(names: Sequence[str]) -> set[str]:
    wanted = {check for name in names for check in _MINDSPORE_CHECKS.get(name, (name,))}
    if unknown := wanted.difference(CHECKS):
        raise UsageError(f"there is no check {unknown.pop()!r:.100}. They are {', '.join(CHECKS)}.")
    return wanted


def _units(devices: Sequence[str | torch.device] | None) -> list[tuple[str, int]]:
    """Expand `devices` to pairs such as ("cpu", 3). A `torch.device` cannot hold every CPU's number."""
    cpus = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    present = {"cpu": cpus, "cuda": range(torch.cuda.device_count())}
    if devices is None:  # Touching another rank's GPU would leave a context in its memory.
        devices = [
            "cpu",
            training_device() if dist.is_initialized() else "cuda" if present["cuda"] else "cpu",
        ]
    units = []
    for device in [devices] if isinstance(devices, str | torch.device) else devices:
        if not (match := re.fullmatch(r"(cpu|cuda)(?::([0-9]{1,6}))?", str(device))):
            raise UsageError(f"{device!r:.100} is not a device such as cpu, cpu:3, cuda or cuda:1.")
        units += [(match[1], n) for n in ([int(match[2])] if match[2] else present[match[1]] or [0])]
    return list(dict.fromkeys(units))


def _test_devices(
    units: list[tuple[str, int]], wanted: Collection[str], seconds: float, timeout_s: float
) -> list[Check]:
    """All units work at once, each on a thread of its own, since load and heat bring faults out."""
    names = [name for name in ("compute", "memory") if name in wanted]
    if not names:
        return []
    stuck = f"it gave no answer within {timeout_s:g} s"
    results = {
        (unit, name): Check(name=name, target="{}:{}".format(*unit), status="could-not-run", detail=stuck)
        for name in names
        for unit in units
    }
    cpu_bytes = int(min(_free_host_bytes() / 4, _HOST_BYTES_A_SECOND * seconds)) // len(units)

    def work(unit: tuple[str, int]) -> None:
        for name in names:
            test = functools.partial(_test_unit, name, *unit, seconds / len(names), cpu_bytes)
            results[unit, name] = run_check(name, results[unit, name].target, test)

    threads_before, deadline = torch.get_num_threads(), time.monotonic() + seconds + timeout_s
    threads = [
        threading.Thread(target=work, args=(unit,), name="endospore-doctor", daemon=True) for unit in units
    ]
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(max(0.0, deadline - time.monotonic()))
    finally:
        torch.set_num_threads(threads_before)  # Each thread's setting is also the default of later ones.
    return list(results.values())


def _test_unit(name: str, kind: str, number: int, seconds: float, cpu_bytes: int) -> str:
    with _threads_lock:
        torch.get_num_threads()  # Sets this thread up, which would otherwise undo the next line later.
        torch.set_num_threads(1)
    if kind == "cpu":
        if hasattr(os, "sched_setaffinity"):
            try:
                os.sched_setaffinity(0, {number})
            except (OSError, OverflowError) as error:
                raise RuntimeError("this process may not run on such a CPU") from error
        device, size = torch.device("cpu"), min(cpu_bytes, _CPU_BYTES_A_SECOND * seconds)
    elif number < torch.cuda.device_count():
        device = torch.device("cuda", number)
        torch.cuda.set_device(device)
        size = min(torch.cuda.mem_get_info(device)[0] // 2, _GPU_BYTES_A_SECOND * seconds)
    else:
        raise RuntimeError("PyTorch sees no such GPU")
    try:
        if name == "compute":
            return compute.check_compute(device, seconds)
        words = torch.empty(max(1 << 17, int(size) // 8), dtype=torch.int64, device=device)
        return memtest.check_memory(words, seconds)
    except torch.AcceleratorError as error:
        raise Faulty(str(error).partition("\n")[0]) from error


def _free_host_bytes() -> int:
    """What the kernel has to spare, or the container if that is less."""
    match = re.search(r"MemAvailable: *([0-9]+)", read_text(Path("/proc/meminfo")))
    free = [1024 * int(match[1]) if match else 1 << 30]
    for names in (
        ("memory.max", "memory.current"),
        ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes"),
    ):
        limit, used = (read_text(Path("/sys/fs/cgroup", name)) for name in names)
        if limit.isdecimal() and used.isdecimal():
            free.append(int(limit) - int(used))
    return min(free)


def _counters(units: list[tuple[str, int]]) -> Iterator[Check]:
    gpus = [number for kind, number in units if kind == "cuda" and number < torch.cuda.device_count()]
    if not gpus:
        yield Check(name="counters", target="cuda", status="skipped", detail="there is no GPU to test")
    for number in gpus:
        yield counters.check_counters(
            f"cuda:{number}", f"GPU-{torch.cuda.get_device_properties(number).uuid}"
        )


def _with_links(local: list[Check], timeout_s: float) -> list[Check]:
    save_group = current_save_group()
    if save_group.size == 1:
        return [*local, Check(name="links", target="this rank", status="skipped", detail="it has no peers")]
    mine = [
        replace(check, target=f"{check.target} of rank {save_group.rank} ({socket.gethostname()})")
        for check in local
    ]
    try:
        everyone = [
            check for theirs in links.share(save_group, mine, list[Check], timeout_s) for check in theirs
        ]
        return [*everyone, *links.check_links(save_group, training_device(), timeout_s)]
    except RankTimeoutError as error:
        return [*mine, Check(name="links", target="this job", status="could-not-run", detail=str(error))]
