"""`endospore run`, with torchrun's flags in both of their spellings."""

from __future__ import annotations

import os
import pkgutil
import re
import shutil
import sys
import tempfile
import uuid
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Parameter, validators

from endospore.cli import slurm
from endospore.cli.affinity import plan_for_this_host
from endospore.cli.doctor import require_health
from endospore.cli.rendezvous import job_token, rendezvous_from_flags, rendezvous_in_step
from endospore.errors import UsageError
from endospore.integrations import attach
from endospore.integrations.ray.notices import Notices
from endospore.launcher.launch_config import LOOPBACK, LaunchConfig, OutputConfig, Program, Rendezvous

_SWITCHES = {"-m", "--module", "--no-python", "--run-path", "--standalone", "--no-spares", "-h", "--help"}
_SWITCHES |= {"--bind", "--doctor", "--no-attach", "--standby"}
_SWITCHES |= {"--json", "--together", "--gpu"}  # Those of `drill` and `dryrun`.
_POSITIVE = validators.Number(gt=0)


def _flag(name: str, *short: str, **details: Any) -> Parameter:
    """A flag as torchrun takes it: with hyphens, with underscores, or from a `PET_` variable."""
    plain = name.replace("-", "_")
    names = dict.fromkeys((f"--{name}", f"--{plain}", *short))
    return Parameter(
        name=tuple(names), env_var=f"PET_{plain.upper()}", show_env_var=False, negative=(), **details
    )


def set_script_apart(tokens: list[str]) -> list[str]:
    """Mark where our flags end, so that the script's own, even `--help`, reach it untouched."""
    at = 0
    while at < len(tokens) and tokens[at].startswith("-") and tokens[at] != "--":
        at += 1 if "=" in tokens[at] or tokens[at].replace("_", "-") in _SWITCHES else 2
    return tokens if at >= len(tokens) or tokens[at] == "--" else [*tokens[:at], "--", *tokens[at:]]


def run(
    script: str,
    /,
    *arguments: Annotated[str, Parameter(allow_leading_hyphen=True)],
    nproc_per_node: Annotated[str | None, _flag("nproc-per-node")] = None,
    max_restarts: Annotated[int, _flag("max-restarts", validator=validators.Number(gte=0))] = 100,
    hang_timeout: Annotated[float | None, _flag("hang-timeout", validator=_POSITIVE)] = None,
    grace_period: Annotated[
        float, _flag("grace-period", "--shutdown-timeout", "--shutdown_timeout", validator=_POSITIVE)
    ] = 120,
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
    run_path: Annotated[bool, _flag("run-path")] = False,
    log_dir: Annotated[Path | None, _flag("log-dir")] = None,
    redirects: Annotated[str | None, _flag("redirects", "-r")] = None,
    tee: Annotated[str | None, _flag("tee", "-t")] = None,
    local_ranks_filter: Annotated[str | None, _flag("local-ranks-filter")] = None,
    status_file: Annotated[Path | None, _flag("status-file")] = None,
    role: Annotated[str, _flag("role")] = "default",
    monitor_interval: Annotated[float, _flag("monitor-interval", validator=_POSITIVE)] = 0.1,
    start_method: Annotated[Literal["spawn", "fork", "forkserver"], _flag("start-method")] = "spawn",
    nnodes: Annotated[str | None, _flag("nnodes")] = None,
    node_rank: Annotated[int | None, _flag("node-rank", validator=validators.Number(gte=0))] = None,
    standalone: Annotated[bool, _flag("standalone")] = False,
    master_addr: Annotated[str | None, _flag("master-addr")] = None,
    master_port: Annotated[
        int | None, _flag("master-port", validator=validators.Number(gte=0, lt=65536))
    ] = None,
    local_addr: Annotated[str | None, _flag("local-addr")] = None,
    rdzv_backend: Annotated[Literal["static", "c10d"], _flag("rdzv-backend")] = "static",
    rdzv_endpoint: Annotated[str | None, _flag("rdzv-endpoint")] = None,
    rdzv_id: Annotated[str | None, _flag("rdzv-id")] = None,
    rdzv_conf: Annotated[str, _flag("rdzv-conf")] = "",
) -> int:
    """Start a script's workers on this host, and replace those that die. Run it on each node.

    Parameters
    ----------
    script
        The training script.
    arguments
        Its arguments.
    nproc_per_node
        How many workers: a number, `gpu`, `cpu` or `auto`. By default 1, or what srun has allocated.
    max_restarts
        How many workers may be replaced in all. A node's workers count as one.
    hang_timeout
        Seconds that a step may take. By default this adapts to the run.
    grace_period
        Seconds that the workers get to save and exit after a request to stop.
    policy
        An object that chooses the response to faults, as `module:name`.
    no_spares
        Keep no spare processes. Each has run the script's opening imports, and takes their memory.
    no_attach
        Leave Hugging Face's and Lightning's trainers alone. A death under one then restarts every worker.
    standby
        Have spares run the script up to an attached trainer's `train` or `fit`, as `job.standby()` does.
    bind
        Bind each worker to its own cores, as `endospore affinity` shows.
    bind_cpus
        Bind within these CPUs, as `0-15,32`, or to a list for each worker, as `0-7;8-15`.
    bind_roles
        Bind with these positions in each worker's list, as `main=0;communication=1;loaders=2-3`.
    doctor
        First test this host's hardware, and start nothing if it is faulty.
    doctor_seconds
        Do so for about this long, and not for 10 s.
    module
        The script is a module's name, as for `python -m`.
    no_python
        The script is an executable.
    run_path
        Run the script in the worker's own interpreter, as is the default.
    log_dir
        Copy each rank's output to files in this folder.
    redirects
        Streams that go only to files: 1 output, 2 errors, 3 both, or by rank as in `0:1,1:3`.
    tee
        Streams that go to files and the console, given as for --redirects.
    local_ranks_filter
        Show only these ranks' output, as in `0,2`.
    status_file
        Write the run's exit status to this file, for a scheduler that mixes in that of lost nodes.
    role
        The value of ROLE_NAME.
    monitor_interval
        Seconds between the launcher's looks at its timers. A death is noticed at once.
    start_method
        All mean the same: workers come from a fresh process that has imported torch and used no GPU.
    nnodes
        How many nodes: a number, or `MIN:MAX` for a run that may shrink and grow. By default 1, or srun's.
    node_rank
        This node's place. With the static backend, node 0 is the head.
    standalone
        One node on a free port, whatever the other flags and Slurm say.
    master_addr
        The head's address, unless --rdzv-endpoint gives it. By default 127.0.0.1, or srun's first node.
    master_port
        The head's port, unless --rdzv-endpoint gives it. One node takes a free one by default.
    local_addr
        Where the other nodes reach this one. By default its address on the way to the head.
    rdzv_backend
        With c10d, the head is the launcher that can listen at the endpoint.
    rdzv_endpoint
        Where the launchers meet, as `HOST:PORT`. With one node, the port is the store's, on loopback.
    rdzv_id
        The run's name, the same on every node.
    rdzv_conf
        Settings as in `join_timeout=600,last_call_timeout=30,keep_alive_interval=5`.
    """
    if sys.platform != "linux":
        raise UsageError("`endospore run` needs Linux. Elsewhere, start the script with python or torchrun.")
    if module + no_python + run_path > 1:
        raise UsageError("--module, --no-python and --run-path exclude each other.")
    if standby and (no_spares or no_python):
        raise UsageError("--standby needs spares of a Python script, so neither --no-spares nor --no-python.")
    if standby:
        os.environ[attach.STANDBY_VARIABLE] = "1"
    endpoint = rdzv_endpoint or master_addr
    # A command that says how many nodes meet where has arranged that itself, perhaps across several steps.
    step = None if standalone or (nnodes and endpoint) else slurm.current_step()
    if step and step.local_task:
        slurm.lend_to_launcher(step)
        return 0
    if step:
        slurm.borrow_from_tasks(step)
    if status_file and not status_file.parent.is_dir():
        raise UsageError(f"--status-file {str(status_file)!r} is in no folder that exists.")
    workers = _worker_count(nproc_per_node) if nproc_per_node is not None else step.workers if step else 1
    program = _program("module" if module else "executable" if no_python else "script", script, arguments)
    flags: dict[str, Any] = {
        "backend": rdzv_backend,
        "port": master_port,
        "settings": rdzv_conf,
        "node_rank": node_rank,
        "local_address": local_addr,
    }
    if standalone:
        rendezvous = Rendezvous()
    elif step:
        rendezvous = rendezvous_in_step(step, nnodes=nnodes, endpoint=endpoint, **flags)
    else:
        rendezvous = rendezvous_from_flags(nnodes=nnodes or "1", endpoint=endpoint or LOOPBACK, **flags)
    run_id = rdzv_id or (step.run_id if step else "none" if rendezvous.has_peers else str(uuid.uuid4()))
    binds = bind or bind_cpus is not None or bind_roles is not None
    config = LaunchConfig(
        program=program if no_attach else replace(program, prelude=f"{attach.__name__}:install"),
        workers=workers,
        max_restarts=max_restarts,
        hang_timeout_s=hang_timeout,
        grace_s=grace_period,
        spares=not no_spares,
        bindings=plan_for_this_host(workers, bind_cpus, bind_roles).workers if binds else (),
        policy=_policy(policy) if policy else None,
        rendezvous=rendezvous,
        token=job_token(rendezvous, run_id),
        run_id=run_id,
        role=role,
        poll_s=monitor_interval,
        output=_output(workers, log_dir, redirects, tee, local_ranks_filter),
        status_file=status_file,
        exporter=f"{attach.__name__}:export_checkpoint",
    )
    if doctor or doctor_seconds:
        require_health(doctor_seconds or 10)
    from endospore.launcher.agent import launch

    notices = Notices()
    return launch(config, on_head=notices.lead_at, on_folder=notices.know_folder)


def _program(
    kind: Literal["script", "module", "executable"], target: str, arguments: tuple[str, ...]
) -> Program:
    if kind == "script" and not Path(target).exists():
        raise UsageError(f"there is no script {target!r}. For a module, pass -m.")
    if kind == "executable" and shutil.which(target) is None:
        raise UsageError(f"{target!r} is not an executable.")
    return Program(kind, target, arguments)


def _worker_count(text: str) -> int:
    if text.isdecimal() and int(text) > 0:
        return int(text)
    if text not in ("gpu", "cpu", "auto"):
        raise UsageError(f"--nproc-per-node takes a number above 0, gpu, cpu or auto, not {text!r}.")
    import torch

    gpus = 0 if text == "cpu" else torch.cuda.device_count()
    if text == "gpu" and not gpus:
        raise UsageError("--nproc-per-node is gpu, but PyTorch sees none.")
    return gpus or len(os.sched_getaffinity(0))


def _policy(name: str) -> Any:
    sys.path.insert(0, str(Path.cwd()))
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(f"--policy {name!r} cannot be imported: {error}") from error
    policy = found() if isinstance(found, type) else found
    if not callable(getattr(policy, "respond", None)):
        raise UsageError(f"--policy {name!r} has no method `respond(fault, default)`.")
    return policy


def _output(
    workers: int, folder: Path | None, redirects: str | None, tee: str | None, ranks: str | None
) -> OutputConfig:
    if ranks and not (re.fullmatch(r"[0-9]+(,[0-9]+)*", ranks)):
        raise UsageError(f"--local-ranks-filter takes ranks such as 0,2, not {ranks!r}.")
    to_file = _streams("--tee", tee or ("3" if folder and not redirects else "0"), workers)
    redirected = _streams("--redirects", redirects or "0", workers)
    if folder is None and any((*to_file.values(), *redirected.values())):
        from endospore.launcher.output import remark  # Only Linux gets here.

        folder = Path(tempfile.mkdtemp(prefix="endospore-logs-"))
        remark(f"logs go to {folder}")
    if folder:
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"cannot make the log folder {str(folder)!r}: {error.strerror}") from error
    return OutputConfig(
        log_dir=folder,
        to_file=to_file,
        to_file_only={rank: streams & ~to_file.get(rank, 0) for rank, streams in redirected.items()},
        shown_ranks=frozenset(map(int, ranks.split(","))) if ranks else None,
    )


def _streams(flag: str, text: str, workers: int) -> dict[int, int]:
    if re.fullmatch(r"[0-3]", text):
        return dict.fromkeys(range(workers), int(text))
    if not re.fullmatch(r"[0-9]+:[0-3](,[0-9]+:[0-3])*", text):
        raise UsageError(f"{flag} takes 0 to 3, or pairs of rank and number such as 0:1,1:3, not {text!r}.")
    return {int(rank): int(streams) for rank, streams in (pair.split(":") for pair in text.split(","))}
