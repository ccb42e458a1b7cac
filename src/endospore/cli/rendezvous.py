"""From torchrun's flags for many nodes, and Slurm's step, to a `Rendezvous`."""

from __future__ import annotations

import re
import secrets
from dataclasses import replace
from typing import Any

from endospore.cli.slurm import SlurmStep
from endospore.errors import UsageError
from endospore.launcher.launch_config import LOOPBACK, Rendezvous
from endospore.launcher.secret import shared_token
from endospore.recovery.rpc.channel import listen

_DEFAULT_PORTS = {"static": 29500, "c10d": 29400}
_SECONDS = ("join_timeout", "timeout", "last_call_timeout", "keep_alive_interval", "read_timeout")


def rendezvous_from_flags(
    *,
    nnodes: str,
    backend: str,
    endpoint: str,
    port: int | None,
    settings: str,
    node_rank: int | None,
    local_address: str | None,
) -> Rendezvous:
    least, most = _node_range(nnodes)
    host, given_port = _host_and_port(endpoint)
    port = port if given_port is None else given_port
    if node_rank is not None and node_rank >= most:
        raise UsageError(f"--node-rank is {node_rank}, but --nnodes is {nnodes}.")
    options = _options(settings)
    if most == 1:
        return Rendezvous(endpoint=(LOOPBACK, port or 0))
    if port == 0:
        raise UsageError("several nodes cannot meet at port 0. Name one in --rdzv-endpoint.")
    options.setdefault("is_head", node_rank == 0 if backend == "static" and node_rank is not None else None)
    return Rendezvous(
        least_nodes=least,
        most_nodes=most,
        endpoint=(host, port or _DEFAULT_PORTS[backend]),
        node_rank=node_rank,
        local_address=local_address and _own_address(local_address),
        **options,
    )


def rendezvous_in_step(
    step: SlurmStep,
    *,
    nnodes: str | None,
    backend: str,
    endpoint: str | None,
    port: int | None,
    settings: str,
    node_rank: int | None,
    local_address: str | None,
) -> Rendezvous:
    """The rendezvous under `srun`: the step fills in missing flags. Nodes beyond `nnodes` stand by."""
    allocated = len(step.nodes)
    least, most = _node_range(nnodes or str(allocated))
    if least > allocated:
        raise UsageError(
            f"--nnodes is {nnodes}, but srun has started this on {allocated}. "
            "Give it more nodes, or name an --rdzv-endpoint at which others join."
        )
    host = _host_and_port(endpoint)[0] if endpoint else None
    meeting = rendezvous_from_flags(
        nnodes=str(allocated),
        backend=backend,
        endpoint=endpoint or LOOPBACK,
        port=step.port if port is None and allocated > 1 else port,
        settings=settings,
        node_rank=node_rank,
        local_address=local_address,
    )
    if allocated == 1:
        return meeting
    return replace(
        meeting,
        least_nodes=least,
        most_nodes=min(most, allocated),
        endpoint=(host or step.head_address(), meeting.endpoint[1]),
        is_head=step.index == 0 if meeting.is_head is None and not host else meeting.is_head,
        node_rank=step.index if node_rank is None else node_rank,
        allocated_nodes=allocated,
        # That is long enough for a standby to find a new head, and for a link to come back from a blip.
        rejoin_timeout_s=None if "join_timeout_s" in _options(settings) else meeting.silence_s,
    )


def job_token(rendezvous: Rendezvous, run_id: str) -> bytes:
    """The token that authenticates a run's connections: random on one node, shared on several."""
    return shared_token(run_id) if rendezvous.has_peers else secrets.token_bytes(32)


def _node_range(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]{1,6})(?::([0-9]{1,6}))?", text.strip())
    if not match or not 0 < int(match[1]) <= int(match[2] or match[1]):
        raise UsageError(f"--nnodes takes a number above 0, or MIN:MAX, not {text!r}.")
    return int(match[1]), int(match[2] or match[1])


def _host_and_port(address: str) -> tuple[str, int | None]:
    match = re.fullmatch(r"(\[[\w:.%]+\]|[\w.-]*|::1)(?::([0-9]{1,5}))?", address.strip())
    if not match or int(match[2] or 0) > 65535:
        raise UsageError(f"{address!r} is not HOST or HOST:PORT.")
    return match[1].strip("[]") or "localhost", int(match[2]) if match[2] else None


def _own_address(name: str) -> str:
    try:
        with listen(name, 0) as probe:
            return str(probe.getsockname()[0])
    except OSError as error:
        raise UsageError(f"--local-addr {name!r} is not an address of this host: {error.strerror}") from error


def _options(text: str) -> dict[str, Any]:
    """Read --rdzv-conf, whose keys and defaults are torchrun's."""
    options: dict[str, Any] = {}
    numbers: dict[str, float] = {}
    for item in filter(str.strip, text.split(",")):
        key, _, value = map(str.strip, item.partition("="))
        if key == "is_host" and value.lower() in ("1", "true", "t", "yes", "y", "0", "false", "f", "no", "n"):
            options["is_head"] = value.lower()[0] in "1ty"
        elif key in (*_SECONDS, "keep_alive_max_attempt") and re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", value):
            numbers[key] = float(value)
        else:
            raise UsageError(
                f"--rdzv-conf cannot take {item.strip()!r}. It takes is_host, keep_alive_max_attempt, "
                f"and seconds for {', '.join(_SECONDS)}."
            )
    keep_alive_s = numbers.get("keep_alive_interval", 5) * numbers.get("keep_alive_max_attempt", 3)
    if (silence_s := numbers.get("read_timeout", keep_alive_s)) < 2:
        raise UsageError(f"--rdzv-conf would count a node as lost after {silence_s:g} s. Allow 2 s or more.")
    if (join_timeout_s := numbers.get("join_timeout", numbers.get("timeout"))) is not None:
        options["join_timeout_s"] = join_timeout_s
    return options | {
        "silence_s": silence_s,
        "last_call_s": numbers.get("last_call_timeout", Rendezvous.last_call_s),
    }
