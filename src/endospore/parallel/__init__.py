"""Spreading a model over ranks, on torch's `DeviceMesh` and `DTensor`. `docs/parallel.md` is the guide.

from endospore.parallel import ParallelConfig, parallelize

parallel = parallelize(model, ParallelConfig(pipeline=2, microbatches=4), loss_fn=cross_entropy)
loss = parallel.step(inputs, target=labels)
"""

from endospore.parallel.config import ParallelConfig
from endospore.parallel.deduplicated_load import load_deduplicated
from endospore.parallel.layout import Layout
from endospore.parallel.model import ParallelModel, parallelize
from endospore.parallel.plan import Plan
from endospore.parallel.plan_search import Costs, find_plan
from endospore.parallel.replica_groups import broadcast_parameters, redundancy
from endospore.parallel.sharding import shard
from endospore.parallel.strategy_file import save_strategy

__all__ = [
    "Costs",
    "Layout",
    "ParallelConfig",
    "ParallelModel",
    "Plan",
    "broadcast_parameters",
    "find_plan",
    "load_deduplicated",
    "parallelize",
    "redundancy",
    "save_strategy",
    "shard",
]
