"""`endospore doctor`: alone on a host, or as every rank of a launch."""

from __future__ import annotations

import os
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import msgspec
from cyclopts import Parameter, validators

from endospore.cli.affinity import Workers
from endospore.cli.arguments import Json, Repeated
from endospore.cli.terminal import columns, say, say_json
from endospore.diagnostics.doctor.health import Health
from endospore.errors import EndosporeError, UsageError

_PATIENCE_S = 600

Seconds = Annotated[float, Parameter(validator=validators.Number(gt=0))]


def doctor(
    *checks: str,
    seconds: Seconds = 10,
    device: Repeated = (),
    folder: Path | None = None,
    nproc_per_node: Workers = None,
    timeout: Seconds = 120,
    json: Json = False,
) -> int:
    """Test this host's CPUs, GPUs, memory, disk and links. Under a launcher, test all of the job's hosts.

    Parameters
    ----------
    checks
        Some of compute, memory, counters, disk, shared-memory and links. By default all.
    seconds
        About how long to take.
    device
        Test only this device: cpu, cpu:3, cuda or cuda:1. May be repeated.
    folder
        Whose disk to test. By default that of temporary files.
    nproc_per_node
        How many ranks to start for the link test. By default one for each GPU, or two.
    timeout
        Seconds that a device or a rank may keep the test waiting.
    """
    from endospore.diagnostics.doctor.hosts import examine_host, examine_job

    if os.environ.get("WORLD_SIZE", "1") != "1" and "RANK" in os.environ:
        if nproc_per_node:
            raise UsageError("the launcher has started the ranks, so leave --nproc-per-node out.")
        health = examine_job(
            *checks, seconds=seconds, devices=device or None, folder=folder, timeout_s=timeout
        )
        if os.environ["RANK"] != "0":
            return 0  # A launcher would end rank 0 for it, perhaps before it has printed.
    else:
        health = examine_host(
            *checks,
            workers=nproc_per_node,
            seconds=seconds,
            devices=device or None,
            folder=folder,
            timeout_s=timeout,
        )
    if json:
        say_json({"status": health.status, "code": health.code, **asdict(health)})
    else:
        say(*columns([(c.status, c.name, c.target, c.detail) for c in health.checks]), "", str(health))
    return int(health.status != "healthy")


def require_health(seconds: float) -> None:
    """Test this host before a launch, in a child process so that the launcher holds no GPU."""
    command = [sys.executable, "-m", "endospore", "doctor", "--json", f"--seconds={seconds}"]
    alone = {**os.environ, "WORLD_SIZE": "1"}
    try:
        done = subprocess.run(command, env=alone, stdout=subprocess.PIPE, timeout=seconds + _PATIENCE_S)
        health = msgspec.json.decode(done.stdout, type=Health)
    except (subprocess.TimeoutExpired, ValueError) as error:
        raise EndosporeError("the doctor crashed or hung on this host, so nothing was started.") from error
    if health.status == "faulty":
        raise EndosporeError(f"nothing was started, since this host is {health}")
    say(f"[endospore] doctor: {health}", error=True)
