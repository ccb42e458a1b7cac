"""`endospore ray`."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter, validators

from endospore.cli.arguments import Repeated
from endospore.errors import UsageError
from endospore.integrations.ray import run

_POSITIVE, _COUNT = validators.Number(gt=0), validators.Number(gte=0)


def _flag(name: str, *short: str, **details: Any) -> Parameter:
    """A flag that is taken with hyphens or with underscores, as those of `endospore run` are."""
    names = dict.fromkeys((f"--{name}", f"--{name.replace('-', '_')}", *short))
    return Parameter(name=tuple(names), negative=(), **details)


def ray(
    script: str,
    /,
    *arguments: Annotated[str, Parameter(allow_leading_hyphen=True)],
    address: str | None = None,
    nnodes: str = "1",
    nproc_per_node: Annotated[str, _flag("nproc-per-node")] = "1",
    cpus_per_node: Annotated[float | None, _flag("cpus-per-node", validator=_COUNT)] = None,
    gpus_per_node: Annotated[int | None, _flag("gpus-per-node", validator=_COUNT)] = None,
    resource: Repeated = (),
    working_dir: Annotated[Path | None, _flag("working-dir")] = None,
    env: Repeated = (),
    placement_timeout: Annotated[float, _flag("placement-timeout", validator=_POSITIVE)] = 600,
    max_restarts: Annotated[int, _flag("max-restarts", validator=_COUNT)] = 100,
    rdzv_conf: Annotated[str, _flag("rdzv-conf")] = "",
    hang_timeout: Annotated[float | None, _flag("hang-timeout", validator=_POSITIVE)] = None,
    grace_period: Annotated[float | None, _flag("grace-period", validator=_POSITIVE)] = None,
    policy: str | None = None,
    no_spares: Annotated[bool, _flag("no-spares")] = False,
    no_attach: Annotated[bool, _flag("no-attach")] = False,
    standby: Annotated[bool, _flag("standby")] = False,
    bind: Annotated[bool, _flag("bind")] = False,
    bind_cpus: Annotated[str | None, _flag("bind-cpus")] = None,
    bind_roles: Annotated[str | None, _flag("bind-roles")] = None,
    doctor: Annotated[bool, _flag("doctor")] = False,
    doctor_seconds: Annotated[float | None, _flag("doctor-seconds", validator=_POSITIVE)] = None,
    module: Annotated[bool, _flag("module", "-m")] = False,
    no_python: Annotated[bool, _flag("no-python")] = False,
    log_dir: Annotated[Path | None, _flag("log-dir")] = None,
    redirects: Annotated[str | None, _flag("redirects", "-r")] = None,
    tee: Annotated[str | None, _flag("tee", "-t")] = None,
    local_ranks_filter: Annotated[str | None, _flag("local-ranks-filter")] = None,
) -> int:
    """Run a script on a Ray cluster, with one launcher on each node. Ray replaces the nodes that are lost.

    Parameters
    ----------
    script
        The training script.
    arguments
        Its arguments.
    address
        The cluster's, or `auto`. By default RAY_ADDRESS, and without that a local Ray is started.
    nnodes
        How many nodes: a number, or `MIN:MAX` for a run that may shrink and grow.
    nproc_per_node
        How many workers on each: a number, `gpu`, `cpu` or `auto`.
    cpus_per_node
        CPUs to reserve on each node. By default one for each worker.
    gpus_per_node
        GPUs to reserve on each node. By default one for each worker, if the cluster has any.
    resource
        Another of Ray's resources to reserve on each node, as `NAME=AMOUNT`. May be repeated.
    working_dir
        Have Ray copy this folder to each node, and start there. By default the nodes share the present one.
    env
        A variable for the workers: `NAME=VALUE`, or `NAME` for its value here. May be repeated.
    placement_timeout
        Seconds to wait while Ray has too few nodes to start on.
    max_restarts
        As for `endospore run`.
    rdzv_conf
        As for `endospore run`, without `is_host`.
    hang_timeout
        As for `endospore run`.
    grace_period
        As for `endospore run`.
    policy
        As for `endospore run`.
    no_spares
        As for `endospore run`.
    no_attach
        As for `endospore run`.
    standby
        As for `endospore run`.
    bind
        As for `endospore run`.
    bind_cpus
        As for `endospore run`.
    bind_roles
        As for `endospore run`.
    doctor
        As for `endospore run`.
    doctor_seconds
        As for `endospore run`.
    module
        As for `endospore run`.
    no_python
        As for `endospore run`.
    log_dir
        As for `endospore run`, on each node.
    redirects
        As for `endospore run`.
    tee
        As for `endospore run`.
    local_ranks_filter
        As for `endospore run`, on each node.
    """
    passed_on = {
        "hang-timeout": hang_timeout,
        "grace-period": grace_period,
        "policy": policy,
        "no-spares": no_spares,
        "no-attach": no_attach,
        "standby": standby,
        "bind": bind,
        "bind-cpus": bind_cpus,
        "bind-roles": bind_roles,
        "doctor": doctor,
        "doctor-seconds": doctor_seconds,
        "module": module,
        "no-python": no_python,
        "log-dir": log_dir,
        "redirects": redirects,
        "tee": tee,
        "local-ranks-filter": local_ranks_filter,
    }
    counts = {"CPU": cpus_per_node, "GPU": gpus_per_node}
    return run(
        script,
        arguments,
        address=address,
        nnodes=nnodes,
        nproc_per_node=nproc_per_node,
        resources=dict(map(_resource, resource)) | {name: n for name, n in counts.items() if n is not None},
        working_dir=working_dir,
        env=dict(map(_variable, env)),
        placement_timeout_s=placement_timeout,
        max_restarts=max_restarts,
        rdzv_conf=rdzv_conf,
        flags=[f"--{name}" if v is True else f"--{name}={v}" for name, v in passed_on.items() if v],
    )


def _resource(text: str) -> tuple[str, float]:
    name, _, amount = text.rpartition("=")
    with contextlib.suppress(ValueError):
        if name:
            return name, float(amount)
    raise UsageError(f"--resource takes NAME=AMOUNT, not {text!r}.")


def _variable(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals and name not in os.environ:
        raise UsageError(f"--env names {name!r}, which is not set here.")
    return name, value if equals else os.environ[name]
