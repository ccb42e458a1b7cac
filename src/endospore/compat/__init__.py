"""MindSpore's checkpoint, sharding and export functions, under their own names and arguments.

They work on NumPy arrays and torch modules. `docs/compat.md` lists where they differ from the originals.

    from endospore import compat as ms

    weights = ms.load_checkpoint("net.ckpt")
"""

from typing import TYPE_CHECKING, Any

from endospore.compat.checkpoint_files import (
    async_ckpt_thread_status,
    check_checkpoint,
    ckpt_to_safetensors,
    load_checkpoint,
    load_checkpoint_async,
    load_segmented_checkpoints,
    safetensors_to_ckpt,
    save_checkpoint,
)
from endospore.compat.distributed import parallel_config, parameter_broadcast, sync_pipeline_shared_parameters
from endospore.compat.networks import load_param_into_net
from endospore.compat.parameters import Parameter, Tensor
from endospore.compat.resuming import resume_from_checkpoint
from endospore.compat.shipping import convert_model, export, load, load_obf_params_into_net, obfuscate_ckpt
from endospore.compat.strategies import (
    build_searched_strategy,
    get_ckpt_path_with_strategy,
    get_parameter_redundancy,
    merge_pipeline_strategys,
    merge_sliced_parameter,
    rank_list_for_transform,
    remove_param_redundancy,
    restore_group_info_list,
)
from endospore.compat.transforms import (
    load_distributed_checkpoint,
    transform_checkpoint_by_rank,
    transform_checkpoints,
    unified_safetensors,
)

if TYPE_CHECKING:
    from endospore.parallel import Layout, shard

convert_checkpoint_by_rank = transform_checkpoint_by_rank
convert_checkpoints = transform_checkpoints
rank_list_for_convert = rank_list_for_transform

__all__ = [
    "Layout",
    "Parameter",
    "Tensor",
    "async_ckpt_thread_status",
    "build_searched_strategy",
    "check_checkpoint",
    "ckpt_to_safetensors",
    "convert_checkpoint_by_rank",
    "convert_checkpoints",
    "convert_model",
    "export",
    "get_ckpt_path_with_strategy",
    "get_parameter_redundancy",
    "load",
    "load_checkpoint",
    "load_checkpoint_async",
    "load_distributed_checkpoint",
    "load_obf_params_into_net",
    "load_param_into_net",
    "load_segmented_checkpoints",
    "merge_pipeline_strategys",
    "merge_sliced_parameter",
    "obfuscate_ckpt",
    "parallel_config",
    "parameter_broadcast",
    "rank_list_for_convert",
    "rank_list_for_transform",
    "remove_param_redundancy",
    "restore_group_info_list",
    "resume_from_checkpoint",
    "safetensors_to_ckpt",
    "save_checkpoint",
    "shard",
    "sync_pipeline_shared_parameters",
    "transform_checkpoint_by_rank",
    "transform_checkpoints",
    "unified_safetensors",
]


def __getattr__(name: str) -> Any:
    """These two import torch."""
    if name not in ("Layout", "shard"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from endospore import parallel

    return getattr(parallel, name)
