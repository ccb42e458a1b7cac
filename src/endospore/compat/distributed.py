"""MindSpore's functions for a network that is spread over ranks. Each imports torch when it is called."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from endospore.errors import UsageError

if TYPE_CHECKING:
    from endospore.parallel import ParallelConfig

_MODES = ("stand_alone", "data_parallel", "hybrid_parallel", "semi_auto_parallel", "auto_parallel")

#: Keys with one value that we can honour, and what to do about the others.
_FIXED: dict[str, tuple[Any, str]] = {
    "gradients_mean": (True, "Gradients are always averaged; scale the loss to sum them."),
    "loss_repeated_mean": (True, "Gradients are always averaged."),
    "full_batch": (False, "Give each rank its share, by `data_rank` and `data_size`."),
    "dataset_strategy": ("data_parallel", "Give each rank its share, by `data_rank` and `data_size`."),
    "pipeline_result_broadcast": (True, "`step` and `predict` always return their result on every stage."),
    "optimizer_weight_shard_aggregated_save": (False, "A checkpoint always holds whole tensors, in shards."),
    "enable_alltoall": (False, "DTensor chooses its collectives itself."),
    "dump_local_norm": (False, "Use `endospore.diagnostics.LocalNorms`."),
    "dump_device_local_norm": (False, "Use `endospore.diagnostics.LocalNorms`."),
}
_ELSEWHERE = {
    "search_mode": "Call `endospore.parallel.find_plan`, and pass its plan.",
    "global_rank": "The launcher gives each worker its rank.",
    "all_reduce_fusion_config": "Fuse by size, with comm_fusion.",
    "strategy_ckpt_config": "Use `endospore.parallel.save_strategy`, and `Plan.save` and `Plan.load`.",
    "dump_local_norm_path": "Use `endospore.diagnostics.LocalNorms`.",
    "parallel_optimizer_threshold": "Small weights share one collective, so all are cut.",
}


def parallel_config(
    *, tensor: int = 1, plan: Any = None, microbatches: int | None = None, **keys: Any
) -> ParallelConfig:
    """Turn the keys of `set_auto_parallel_context` into a config for `parallelize`. No global state changes.

    A key that cannot be honoured raises `UsageError`. `tensor`, `plan` and `microbatches` are fields of
    `ParallelConfig` for which MindSpore's context has no key.

        parallel_config(parallel_mode="semi_auto_parallel", pipeline_stages=2, enable_parallel_optimizer=True)
    """
    import torch

    from endospore.parallel import ParallelConfig

    for nested in ("parallel_optimizer_config", "pipeline_config"):
        keys |= _mapping(nested, keys.pop(nested, {}))
    mode, pipeline = keys.pop("parallel_mode", "semi_auto_parallel"), keys.pop("pipeline_stages", 1)
    if mode not in _MODES or (mode in _MODES[:2] and (tensor, pipeline) != (1, 1)):
        raise UsageError(f"parallel_mode {mode!r} does not suit these settings. The modes are {_MODES}.")
    if mode == "auto_parallel" and plan is None:
        raise UsageError(f"auto_parallel needs a plan. {_ELSEWHERE['search_mode']}")
    devices = keys.pop("device_num", 1 if mode == "stand_alone" else None)
    if devices is not None and (
        type(devices) is not int or devices < 1 or devices % (tensor * pipeline or 1)
    ):
        raise UsageError(f"device_num={devices!r} is no multiple of {tensor} x {pipeline} stages")
    shards, sharded = (
        keys.pop("optimizer_weight_shard_size", -1),
        keys.pop("enable_parallel_optimizer", False),
    )
    level = keys.pop("optimizer_level", "level1")
    if level not in ("level1", "level2", "level3") or (not sharded and (shards, level) != (-1, "level1")):
        raise UsageError(
            "optimizer_level is level1, 2 or 3, and it and a shard size need enable_parallel_optimizer"
        )
    schedule = keys.pop("pipeline_scheduler", "1f1b")
    if keys.pop("pipeline_interleave", False) and schedule != "zero_bubble_v":
        schedule = "interleaved" if schedule == "1f1b" else f"interleaved {schedule}"
    wide = [keys.pop(name, False) for name in ("gradient_fp32_sync", "force_fp32_communication")]
    settings = {
        "broadcast": keys.pop("parameter_broadcast", True),
        "fusion_mb": _fusion_mb(keys.pop("comm_fusion", {})),
    }
    for key, value in keys.items():
        if key not in _FIXED or value != _FIXED[key][0]:
            advice = _FIXED[key][1] if key in _FIXED else _ELSEWHERE.get(key, "It is no key that we know.")
            raise UsageError(f"{key}={value!r} cannot be honoured. {advice}")
    return ParallelConfig(
        data=devices and devices // (tensor * pipeline),
        optimizer_shards=1 if not sharded else "all" if shards == -1 else shards,
        optimizer_level=int(level[-1]),  # type: ignore[arg-type]
        tensor=tensor,
        plan=plan,
        pipeline=pipeline,
        schedule=schedule,
        microbatches=microbatches,
        reduce_dtype=torch.float32 if any(wide) else None,
        **settings,
    )


def _mapping(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise UsageError(f"{name} must be a dict, not {value!r}")
    return dict(value)


def _fusion_mb(given: Any) -> Any:
    fusion, sizes = _mapping("comm_fusion", given), []
    if not fusion.pop("openstate", True):
        return 0
    for kind, entry in fusion.items():
        mode = _mapping(kind, entry).get("mode")
        if kind not in ("allreduce", "allgather", "reducescatter") or mode not in ("auto", "size"):
            raise UsageError(f"comm_fusion cannot honour {kind}={entry!r}. Use the mode 'auto' or 'size'.")
        sizes.append(64 if mode == "auto" else entry.get("config"))
    if any(size != sizes[0] for size in sizes):
        raise UsageError(f"one size fuses every kind of collective, and comm_fusion gives {sizes}")
    return sizes[0] if sizes else 64


def parameter_broadcast(
    net: Any, layout: Any = None, cur_rank: int | None = None, initial_rank: int | None = None
) -> None:
    """Make every replica of each slice equal. Every rank must call this.

    A torch module knows its layouts and its ranks, so the other arguments are optional, and are only checked
    against it.
    """
    from endospore.compat.strategies import get_parameter_redundancy
    from endospore.parallel import group_ops, replica_groups

    module = getattr(net, "module", net) if not hasattr(net, "state_dict") else net
    if cur_rank not in (None, group_ops.own_rank()):
        raise UsageError(f"cur_rank is {cur_rank}, and this is rank {group_ops.own_rank()}")
    if layout:
        live = replica_groups.redundancy(module)
        for name, groups in get_parameter_redundancy(layout, initial_rank).items():
            if not all(any(set(group) <= set(held) for held in live.get(name, ())) for group in groups):
                raise UsageError(f"the layout does not say how {name!r} lies. Shard the network first.")
    replica_groups.broadcast_parameters(module)


def sync_pipeline_shared_parameters(net: Any) -> None:
    """Send each tied weight from its first stage to the others. `net` is what `parallelize` returned."""
    from endospore.parallel import ParallelModel

    if not isinstance(net, ParallelModel):
        raise UsageError(
            f"expected the result of `parallelize`, which knows the stages; got {type(net).__name__}"
        )
    net.sync_tied_weights()
