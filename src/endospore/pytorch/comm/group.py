"""A process group that outlives its members, so that DDP, FSDP2 and meshes are never rebuilt."""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from datetime import timedelta
from types import SimpleNamespace
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from endospore.errors import UsageError
from endospore.pytorch.comm import nccl
from endospore.pytorch.comm.async_saves import recoverable_async_saves
from endospore.pytorch.comm.manager import CommManager
from endospore.pytorch.comm.pipelines import restartable_pipelines
from endospore.pytorch.comm.rng_tracker import recoverable_rng_tracker
from endospore.pytorch.comm.spec import Collective, GroupSpec
from endospore.pytorch.comm.work import Work
from endospore.pytorch.intercept import intercept
from endospore.pytorch.patching import patch

BACKEND = "endospore"
NEW_GROUP_TAKES = "group_size", "group_rank", "global_ranks_in_group", "backend"

syncing_module = contextvars.ContextVar("syncing_module", default=False)
"""Set while DDP broadcasts a module's own tensors, which a failure must not blank."""


@contextlib.contextmanager
def syncing_weights() -> Iterator[None]:
    """Mark collectives that copy a module's own tensors. A replacement skips them, as it gets those later."""
    token = syncing_module.set(True)
    try:
        yield
    finally:
        syncing_module.reset(token)


Fill = Literal["keep", "zero", "echo"]

# By method: the positions of the output and input arguments, and what a failure leaves in the outputs.
_METHODS: dict[str, tuple[int | None, int | None, Fill]] = {
    **dict.fromkeys(("allreduce", "allreduce_coalesced", "reduce"), (0, 0, "keep")),
    **dict.fromkeys(("broadcast", "recv", "recv_anysource"), (0, 0, "zero")),
    **dict.fromkeys(
        (
            "allgather",
            "allgather_coalesced",
            "allgather_into_tensor_coalesced",
            "all_gather_single",
            "all_gather_single_coalesced",
            "_allgather_base",
            "gather",
        ),
        (0, 1, "echo"),
    ),
    **dict.fromkeys(
        (
            "alltoall",
            "alltoall_base",
            "all_to_all_single",
            "reduce_scatter",
            "reduce_scatter_single",
            "reduce_scatter_single_coalesced",
            "reduce_scatter_tensor_coalesced",
            "_reduce_scatter_base",
            "scatter",
        ),
        (0, 1, "zero"),
    ),
    "send": (None, 0, "keep"),
    "barrier": (None, None, "keep"),
}
_PAIRWISE = ("send", "recv", "recv_anysource")


class _Backend:
    """What libraries ask of a group's backend. The real one must not get out: a fault replaces it."""

    supports_coalescing = supports_splitting = supports_shrinking = False
    supports_time_estimate = _supports_time_estimate = False

    def __init__(self, group: PermanentGroup, device: torch.device) -> None:
        spec = group.spec
        self._name = spec.backend if torch.device(device).type == "cuda" else "gloo"
        self.rank, self.size, self._set_default_timeout = group.rank, group.size, group.set_timeout
        self.options = SimpleNamespace(
            backend=self._name,
            _timeout=spec.timeout,
            global_ranks_in_group=list(spec.ranks),
            group_name=group.group_name,
            is_high_priority_stream=getattr(spec.options, "is_high_priority_stream", False),
            config=getattr(spec.options, "config", None),
        )

    def name(self) -> str:
        return self._name

    def supports_tensor_alloc(self, device: torch.device) -> bool:
        """Always False, since memory from a communicator's allocator would be freed with it."""
        return False


class PermanentGroup(dist.ProcessGroup):
    """Hands each collective to the `CommManager`, which knows the current generation's real group."""

    def __init__(self, manager: CommManager, spec: GroupSpec, store: dist.Store) -> None:
        super().__init__(spec.rank, spec.size)  # type: ignore[call-arg]
        self.manager, self.spec, self._store = manager, spec, store
        self._batch: list[Collective] | None = None
        self._batch_size: int | None = None  # If the batch ends by itself.
        self._name = self._description = ""

    def getBackendName(self) -> str:
        """For torch's C++, which would go on from the name "gloo" or "nccl" to the backend itself."""
        return BACKEND

    def name(self) -> str:
        return self.spec.backend

    _get_backend_name = name

    @property
    def _device_types(self) -> list[torch.device]:
        """Empty while torch makes the group, or from 2.16 it attaches a recorder that needs a backend."""
        return [torch.device("cpu"), torch.device("cuda")] if self in c10d._world.pg_map else []

    def get_group_store(self) -> dist.Store:
        return self._store

    def set_timeout(self, timeout: timedelta) -> None:
        self.spec = self.manager.set_timeout(self.spec, timeout)

    def monitored_barrier(self, timeout: timedelta | None = None, wait_all_ranks: bool = False) -> None:
        """Run a barrier with a timeout. A rank that is late is a fault, which the job looks into."""
        self.barrier(dist.BarrierOptions()).wait(timeout or self.spec.timeout)

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def shutdown(self) -> None:
        self.manager.remove(self.spec)

    def _get_backend(self, device: torch.device) -> Any:
        return _Backend(self, device)

    def submit(self, collective: Collective) -> Work | None:
        """Route an operation. Returns None if it has joined a batch, which has one `Work` for all."""
        nccl.refuse_capture(collective)
        collective.from_script = True
        if task := self.manager.task:
            return task.run(collective)
        if self._batch is None:
            return self.manager.route(collective)
        self._batch.append(collective)
        if len(self._batch) != self._batch_size:
            return None
        return self._end_coalescing((collective.inputs or collective.outputs)[0].device)

    def collect(self, count: int | None) -> None:
        """Issue the next `count` operations together, or with None those until `_end_coalescing`."""
        self._batch, self._batch_size = [], count

    def _start_coalescing(self, device: torch.device) -> None:
        self.collect(None)

    def _end_coalescing(self, device: torch.device) -> Work:
        """Issue the collected operations as one NCCL group, without which crossed sends deadlock."""
        batch, self._batch = self._batch or [], None

        def issue(group: dist.ProcessGroup) -> dist.Work:
            group._start_coalescing(device)
            for collective in batch:
                try:
                    collective.issue(group)
                except Exception as error:
                    nccl.close_group_left_open(group, collective, error)
                    with contextlib.suppress(RuntimeError):  # The batch is such a group too.
                        group._end_coalescing(device)
                    raise
            return group._end_coalescing(device)

        inputs = [tensor for collective in batch for tensor in collective.inputs]
        outputs = [tensor for collective in batch for tensor in collective.outputs]
        whole = Collective("batch", self.spec, issue, inputs, outputs, _zero, pairwise=True, parts=batch)
        return self.manager.route(whole) if batch else self.manager.finished(whole)


def forget_batches() -> None:
    """Drop coalescing batches that an exception left open. They would swallow later collectives."""
    c10d._world.pg_coalesce_state.clear()
    for group in c10d._world.pg_map:
        if isinstance(group, PermanentGroup):
            group._batch = None


def describe(name: str, spec: GroupSpec, *args: Any, **kwargs: Any) -> Collective:
    """Describe a call of the `ProcessGroup` method `name`."""
    output_at, input_at, fill = _METHODS[name]
    outputs = [] if output_at is None else _tensors(args[output_at])
    inputs = [] if input_at is None else _tensors(args[input_at])
    collective = Collective(
        name,
        spec,
        lambda group: getattr(group, name)(*args, **kwargs),
        inputs,
        outputs,
        None if fill == "keep" else functools.partial(_echo, inputs) if fill == "echo" else _zero,
        pairwise=name in _PAIRWISE,
        arguments=(*args, *kwargs.values()),
    )
    collective.syncs_module = syncing_module.get()
    return collective


def _method(name: str) -> Callable[..., Work | None]:
    def method(self: PermanentGroup, *args: Any, **kwargs: Any) -> Work | None:
        # Asked to be synchronous, NCCL returns no work at all, and so nothing to watch. Callers wait anyway.
        for options in (*args[-1:], *kwargs.values()):
            if getattr(options, "asyncOp", True) is False:
                options.asyncOp = True
            if isinstance(options, dist.BarrierOptions):
                _move_barrier_to_host(options, self.spec)
        return self.submit(describe(name, self.spec, *args, **kwargs))

    return method


def _move_barrier_to_host(options: Any, spec: GroupSpec) -> None:
    """Run a barrier on gloo, after a wait for the device. NCCL's has no tensor to follow."""
    if (options.device_ids or spec.backend == "nccl") and torch.cuda.is_initialized():
        torch.cuda.current_stream().synchronize()
    options.device, options.device_ids = torch.device("cpu"), []


for _name in _METHODS:
    if hasattr(dist.ProcessGroup, _name):
        setattr(PermanentGroup, _name, torch.compiler.disable(_method(_name)))


def _tensors(nested: Any) -> list[torch.Tensor]:
    return [nested] if isinstance(nested, torch.Tensor) else [t for item in nested for t in _tensors(item)]


def _zero(outputs: list[torch.Tensor]) -> None:
    for output in outputs:
        output.data.zero_()


def _echo(inputs: list[torch.Tensor], outputs: list[torch.Tensor]) -> None:
    """Pretend that every rank sent what this one did: zero would be a senseless size or weight."""
    for index, output in enumerate(outputs):
        mine = inputs[index % len(inputs)]
        if mine.numel() and output.numel() % mine.numel() == 0 and output.is_contiguous():
            output.data.view(-1, mine.numel()).copy_(mine.data.reshape(1, -1).clone())
        else:
            output.data.zero_()


def choose_backend(requested: str | None) -> str:
    available = torch.cuda.is_available() and dist.is_nccl_available()
    if requested is None:
        return "nccl" if available else "gloo"
    if requested not in ("gloo", "nccl"):
        raise UsageError(f"backend must be 'gloo' or 'nccl', not {requested!r}.")
    if requested == "nccl" and not available:
        raise UsageError("backend='nccl' needs a GPU and a CUDA build of PyTorch. Leave it out to use gloo.")
    return requested


def choose_device(backend: str, local_rank: int) -> torch.device:
    """Return this worker's device. One that sees a single GPU takes it; see `claim_device`."""
    if backend != "nccl":
        return torch.device("cpu")
    count = torch.cuda.device_count()
    if local_rank >= count > 1:
        raise _too_few_gpus(count)
    return torch.device("cuda", local_rank if count > 1 else 0)


def claim_device(device: torch.device, local_rank: int, store: dist.Store) -> None:
    """Raise if this worker sees one GPU, and another of its node has the same."""
    if device.type == "cuda" and torch.cuda.device_count() == 1:
        key = f"gpu/{torch.cuda.get_device_properties(device).uuid}"
        if int(store.compare_set(key, "", str(local_rank))) != local_rank:
            raise _too_few_gpus(1)


def _too_few_gpus(count: int) -> UsageError:
    return UsageError(
        f"NCCL needs a GPU for each worker, and this host has {count}. Start fewer, or pass backend='gloo'."
    )


@contextlib.contextmanager
def default_group(manager: CommManager, store: dist.Store) -> Iterator[None]:
    """Make the default process group, and every `new_group`, a permanent one for the duration."""
    requested: list[str] = []

    def create(options: Any, backend_options: Any) -> PermanentGroup:
        if not options.global_ranks_in_group:
            return PermanentGroup(manager, manager.world, options.store)
        spec = GroupSpec(
            name=f"{options.group_id}@{options.global_ranks_in_group[0]}",
            rank=options.group_rank,
            size=options.group_size,
            backend="gloo" if requested[-1] == "gloo" else manager.world.backend,
            timeout=options.timeout,
            ranks=tuple(options.global_ranks_in_group),
            options=backend_options,
        )
        manager.add(spec)
        return PermanentGroup(manager, spec, options.store)

    def new_group(
        original: Any, size: int, rank: int, ranks: Any, backend: str, *args: Any, **kwargs: Any
    ) -> Any:
        requested[:] = [backend]
        group, its_store = original(size, rank, ranks, dist.Backend(BACKEND), *args, **kwargs)
        if isinstance(group, PermanentGroup):  # Libraries choose their collectives by this name.
            c10d._world.pg_map[group] = dist.Backend(group.spec.backend), its_store
            c10d._world.pg_backend_config[group] = f"cpu:gloo,cuda:{group.spec.backend}"
        return group, its_store

    world = manager.world
    with (
        _registered(create),
        patch(c10d, "_new_process_group_helper", new_group, takes=NEW_GROUP_TAKES, called_in=c10d),
        patch(c10d, "_get_default_timeout", lambda *_: world.timeout, called_in=c10d),
        patch(c10d, "_check_p2p_op_list", _begin_batch, takes=("p2p_op_list",), called_in=c10d),
        patch(torch._C._distributed_c10d._SymmetricMemory, "rendezvous", _refuse_symmetric_memory),
        intercept([torch.ops._c10d_functional.all_gather_into_tensor_out.default], _all_gather_out),
        recoverable_async_saves(manager),
        recoverable_rng_tracker(),
        manager.clock.timing_stalls() if world.backend == "nccl" else contextlib.nullcontext(),
        restartable_pipelines(manager) if world.size > 1 else contextlib.nullcontext(),
    ):
        dist.init_process_group(
            BACKEND, store=store, rank=world.rank, world_size=world.size, timeout=world.timeout
        )
        try:
            has_setter = hasattr(c10d, "_set_pg_timeout")  # Only scripts call it.
            with patch(c10d, "_set_pg_timeout", _set_timeout) if has_setter else contextlib.nullcontext():
                yield
        finally:
            if dist.is_initialized():
                dist.destroy_process_group()


@contextlib.contextmanager
def _registered(create: Callable[[Any, Any], PermanentGroup]) -> Iterator[None]:
    """torch keeps a backend's maker for good, and through ours it would keep a closed job's model."""
    makers = [create]
    dist.Backend.register_backend(
        BACKEND, lambda *args: makers[0](*args), extended_api=True, devices=["cpu", "cuda"]
    )
    try:
        yield
    finally:
        makers.clear()


def _begin_batch(original: Any, operations: list[dist.P2POp]) -> None:
    """`batch_isend_irecv` starts with this check, however it was imported. It coalesces for no subclass."""
    original(operations)
    group = operations[0].group or dist.group.WORLD
    if isinstance(group, PermanentGroup) and group.spec.backend == "nccl" and operations[0].tensor.is_cuda:
        group.collect(len(operations))


def _set_timeout(original: Any, timeout: timedelta, group: Any = None) -> None:
    group = group or dist.group.WORLD
    group.set_timeout(timeout) if isinstance(group, PermanentGroup) else original(timeout, group)


def group_named(name: str) -> Any:
    resolve: Any = torch._C._distributed_c10d._resolve_process_group
    return resolve(name)


def _all_gather_out(operator: Any, run: Any, args: Any, kwargs: Any) -> Any:
    """torch's kernel calls a method that no Python subclass can override."""
    tensor, _, name = args
    group = group_named(name) if isinstance(name, str) and not tensor.is_meta else name
    if not isinstance(group, PermanentGroup) or tensor.is_meta:
        return run(*args, **kwargs)
    work = group._allgather_base(kwargs["out"], tensor.contiguous())
    torch._C._distributed_c10d._register_work(kwargs["out"], work)
    return kwargs["out"]


def _refuse_symmetric_memory(*_: Any, **__: Any) -> None:
    raise UsageError(
        "A Job cannot recover from a fault with symmetric memory, whose kernels wait for a dead peer and "
        "cannot be aborted. Turn off asynchronous tensor parallelism."
    )


def world_spec(rank: int, size: int, backend: str, timeout_s: float) -> GroupSpec:
    return GroupSpec("world", rank, size, backend, timedelta(seconds=timeout_s))
