"""`run`: its arguments. Ray is imported only once they are found right."""

from __future__ import annotations

import importlib.util
import os
import secrets
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from endospore.errors import UsageError
from endospore.integrations.ray.actor_messages import Command
from endospore.integrations.ray.resources import node_range, plan

_OURS = (
    *("--nnodes", "--nproc-per-node", "--max-restarts", "--node-rank", "--standalone"),
    *("--rdzv-", "--master-", "--local-addr"),
)


def run(
    script: str | os.PathLike[str],
    arguments: Sequence[str] = (),
    *,
    address: str | None = None,
    nnodes: int | str = 1,
    nproc_per_node: int | str = 1,
    resources: Mapping[str, float] | None = None,
    working_dir: str | os.PathLike[str] | None = None,
    env: Mapping[str, str] | None = None,
    placement_timeout_s: float = 600.0,
    max_restarts: int = 100,
    rdzv_conf: str = "",
    flags: Sequence[str] = (),
) -> int:
    """Run a script under `endospore run` on each of `nnodes` of Ray's nodes, and return the run's status.

    That is 0, 75 after a requested stop, 1 after a failure, or 2 if a launcher refuses its flags. The
    workers' lines go to this process's output and errors. In the main thread, Ctrl-C and SIGTERM have the run
    save and stop. Raises `UsageError` for wrong arguments, and `EndosporeError` if Ray cannot be reached.

    Args:
        address: The cluster's. By default the one that this process is connected to, or `RAY_ADDRESS`,
            or else a local Ray that lasts for this call.
        nnodes: A number, or `"MIN:MAX"`.
        nproc_per_node: A number, `"gpu"`, `"cpu"` or `"auto"`.
        resources: What to reserve on each node. By default a `"CPU"` for each worker, and a `"GPU"` too
            if the cluster has any.
        working_dir: A folder for Ray to copy to each node and start in. By default the nodes start in this
            process's working directory, which they must share.
        env: Variables for the workers, beyond those of their node.
        placement_timeout_s: How long to wait while Ray has too few nodes to start on.
        flags: More of `endospore run`'s, as in `["--hang-timeout=300", "--standby"]`.
    """
    if sys.platform != "linux":
        raise UsageError("running on Ray needs Linux. From elsewhere, use `ray job submit`.")
    if isinstance(arguments, str) or isinstance(flags, str):
        raise UsageError("`arguments` and `flags` take a list of words, not one string.")
    if taken := [flag for flag in flags if flag.replace("_", "-").startswith(_OURS)]:
        raise UsageError(f"`flags` cannot take {taken[0]}, which is set for each node by this function.")
    if "is_host" in rdzv_conf:
        raise UsageError("--rdzv-conf cannot take is_host on Ray, where any node may be the head.")
    for name, amount in (resources := dict(resources or {})).items():
        if not 0 <= amount < float("inf") or (name == "GPU" and amount % 1):
            raise UsageError(f"a node cannot reserve {amount:g} of {name!r}.")
    if any(not name or "=" in name for name in env or ()):
        raise UsageError("the name of a variable is empty, or has a `=` in it.")
    target = os.fspath(script)
    if working_dir is not None:
        if not (working_dir := Path(working_dir).resolve()).is_dir():
            raise UsageError(f"--working-dir {str(working_dir)!r} is not a folder.")
        if (path := Path(target).resolve()).exists() and path.is_relative_to(working_dir):
            target = "./" * ("/" in target) + str(path.relative_to(working_dir))
    least, most = node_range(nnodes)
    if importlib.util.find_spec("ray") is None:
        raise UsageError("running on Ray needs the package `ray`: pip install 'endospore[ray]'")
    from endospore.integrations.ray.ray_connection import connected, node_resources
    from endospore.integrations.ray.supervisor import Supervisor
    from endospore.launcher.secret import TOKEN_VARIABLE

    with connected(address, working_dir) as is_local:
        nodes = node_resources()
        if is_local:  # The run's nodes divide this machine.
            nodes = [{name: max(n // most, 1) for name, n in node.items()} for node in nodes]
        needs = plan((least, most), nproc_per_node, resources, nodes)
        sizes = f"--nnodes={least}:{most}", f"--nproc-per-node={needs.workers}"
        command = Command(
            folder=str(Path.cwd()),
            flags=(*flags, *sizes, f"--max-restarts={max_restarts}"),
            rdzv_conf=rdzv_conf,
            program=(target, *map(str, arguments)),
            workers=needs.workers,
            environment={**(env or {}), TOKEN_VARIABLE: secrets.token_hex(32)},
        )
        return Supervisor(command, needs, max_restarts, placement_timeout_s, is_local=is_local).run()
