"""Running the hardware checks from the command line, where there is no process group yet."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import msgspec
import torch
import torch.distributed as dist

from endospore.diagnostics.doctor.health import Check, Health
from endospore.diagnostics.doctor.stress import CHECKS, choose_checks, stress_detect
from endospore.host import plan_binding, read_topology

_START_S = 60.0


def examine_host(
    *checks: str, workers: int | None = None, timeout_s: float = 120.0, **options: Any
) -> Health:
    """`stress_detect` with all checks by default, and with processes of its own for the links."""
    wanted = choose_checks(checks or CHECKS)
    local, workers = wanted - {"links"}, workers or max(2, torch.cuda.device_count())
    with contextlib.ExitStack() as stack:
        links = stack.enter_context(_link_test(workers, timeout_s)) if "links" in wanted else []
        found = stress_detect(*local, timeout_s=timeout_s, **options).checks if local else ()
    return Health((*found, *links))


def examine_job(*checks: str, devices: Sequence[str] | None, timeout_s: float, **options: Any) -> Health:
    """Run the checks as one rank of a launched job. The ranks of a host divide its CPUs between them."""
    local_rank, workers = int(os.environ.get("LOCAL_RANK", "0")), int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    wanted = choose_checks(checks or CHECKS) | {"links"}
    with _group(local_rank, workers, timeout_s) as gpus:
        if devices is None:
            devices = [*(f"cpu:{cpu}" for cpu in _cpus(local_rank % workers, workers)), *gpus]
        return stress_detect(*wanted, devices=devices, timeout_s=timeout_s, **options)


def _cpus(local_rank: int, workers: int) -> Sequence[int]:
    """The CPUs that a local rank tests: its share of the binding plan, and a part of those left unbound."""
    topology = read_topology()
    shares = [worker.cpus for worker in plan_binding(topology, workers).workers]
    return [*shares[local_rank], *sorted(set(topology.cpus).difference(*shares))[local_rank::workers]]


@contextlib.contextmanager
def _group(local_rank: int, workers: int, timeout_s: float, **rendezvous: Any) -> Iterator[list[str]]:
    """Join the other ranks. Yields this rank's GPU, if each has one."""
    on_gpus = workers <= torch.cuda.device_count() and dist.is_nccl_available()
    if on_gpus:
        torch.cuda.set_device(local_rank)
    dist.init_process_group("nccl" if on_gpus else "gloo", timeout=timedelta(seconds=timeout_s), **rendezvous)
    try:
        yield [f"cuda:{local_rank}"] * on_gpus
    finally:
        dist.destroy_process_group()


@contextlib.contextmanager
def _link_test(workers: int, timeout_s: float) -> Iterator[list[Check]]:
    """Start `workers` processes, which load torch during the block and test their links after it.

    The yielded list is filled with the results on exit.
    """
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    if sys.platform == "linux":
        environment |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    found: list[Check] = []
    with contextlib.ExitStack() as stack:
        folder, ranks = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="endospore-"))), []
        log = stack.enter_context((folder / "log").open("w"))
        for rank in range(workers):
            command = [sys.executable, "-m", __name__, *map(str, (folder, rank, workers, timeout_s))]
            ranks.append(
                subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=log, stderr=log)
            )
            stack.enter_context(ranks[-1])
            stack.callback(ranks[-1].kill)
        yield found
        try:
            for process in ranks:
                assert process.stdin is not None
                os.write(process.stdin.fileno(), b"\n")
            ranks[0].wait(_START_S + 3 * timeout_s)
            found += msgspec.json.decode((folder / "result").read_bytes(), type=Health).checks
        except (OSError, ValueError, subprocess.TimeoutExpired) as error:
            detail = (folder / "log").read_text(errors="replace").strip().rpartition("\n")[2] or str(error)
            found.append(
                Check(name="links", target=f"{workers} ranks", status="could-not-run", detail=detail)
            )


def _be_a_rank(folder: Path, rank: int, workers: int, timeout_s: float) -> None:
    if sys.stdin.readline():
        with _group(
            rank,
            workers,
            timeout_s,
            store=dist.FileStore(str(folder / "store")),
            rank=rank,
            world_size=workers,
        ):
            health = stress_detect("links", timeout_s=timeout_s)
            if rank == 0:
                (folder / "result").write_bytes(msgspec.json.encode(health))


if __name__ == "__main__":
    _be_a_rank(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), float(sys.argv[4]))
