"""`shard`: pin the layouts of a function's or a module's inputs, outputs and parameters."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias, TypeVar, cast

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

from endospore.errors import UsageError
from endospore.parallel import group_ops
from endospore.parallel.initial import Init, Initializer, owner
from endospore.parallel.layout import Layout

F = TypeVar("F", bound=Callable[..., Any])
#: A layout, the number of parts for each dimension, or None to cut the first dimension among all ranks.
Strategy: TypeAlias = "Layout | Sequence[int] | None"


def shard(
    fn: F,
    in_strategy: Sequence[Strategy],
    out_strategy: Sequence[Strategy] | None = None,
    parameter_plan: Mapping[str, Strategy] | None = None,
    *,
    init: Init = True,
    seed: int = 0,
) -> F:
    """Run a function or a module on DTensors. Every rank must call this, and then the result.

    `in_strategy` has an entry for each positional argument. A plain tensor there is the whole value, equal
    on every rank. Without `out_strategy` the results are whole, plain tensors, so the callers need not
    change; with it they are DTensors. Layouts in between follow from these.

    A module is changed in place and returned. Parameters that `parameter_plan` does not name are replicated.
    Those on the meta device are created at shard size, with `init` and `seed` as for `parallelize`.

        grid = Layout((2, 2), ("dp", "tp"))
        layer = shard(layer, [grid("dp", None)], parameter_plan={"weight": grid("tp", None)})
    """
    for given in (in_strategy, [] if out_strategy is None else out_strategy):
        if not isinstance(given, tuple | list):
            raise UsageError(f"expected a tuple with a strategy for each tensor, and got {given!r}")
    plan = dict(parameter_plan or {})
    grid = _grid([*in_strategy, *(out_strategy or ()), *plan.values()])
    mesh = grid.mesh()
    if mesh.get_coordinate() is None:
        run: Callable[..., Any] = functools.partial(_refuse, grid)
    else:
        function = fn.forward if isinstance(fn, nn.Module) else fn

        @functools.wraps(function)
        def run(*args: Any, **kwargs: Any) -> Any:
            inputs = _place(args, in_strategy, grid, "in_strategy")
            with _PlainIsReplicated(mesh):
                result = function(*inputs, **kwargs)
            if out_strategy is None:
                return _map(
                    result, lambda tensor: tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
                )
            if isinstance(result, tuple | list):
                return _like(result, _place(result, out_strategy, grid, "out_strategy"))
            return _place([result], out_strategy, grid, "out_strategy")[0]

    if isinstance(fn, nn.Module):
        _shard_parameters(fn, plan, grid, Initializer(fn, init, seed))
        fn.forward = run
        return cast(F, fn)
    if plan or init is not True:
        raise UsageError("parameter_plan and init need a module. A function has no parameters.")
    return cast(F, run)


def _refuse(grid: Layout, *args: Any, **kwargs: Any) -> None:
    raise UsageError(
        f"only the ranks {grid.rank_list} of the layout can call this, not {group_ops.own_rank()}"
    )


def _grid(strategies: Sequence[Strategy]) -> Layout:
    """The one grid of the layouts given, or else all ranks, with an axis for each prime factor."""
    grids = {replace(s, dimensions=None) for s in strategies if isinstance(s, Layout)}
    if len(grids) > 1:
        raise UsageError(f"the layouts of one call must share a grid; got {sorted(map(repr, grids))}")
    if grids:
        return grids.pop()
    factors, rest = list[int](), group_ops.world_size()
    while rest > 1 or not factors:
        factors.append(next((n for n in range(2, rest + 1) if rest % n == 0), 1))
        rest //= factors[-1]
    return Layout(tuple(factors), tuple(f"axis{index}" for index in range(len(factors))))


def _layout(strategy: Strategy, grid: Layout, ndim: int) -> Layout:
    if isinstance(strategy, Layout):
        return strategy
    if strategy is None:
        strategy = [grid.size, *[1] * ndim][:ndim]
    if not isinstance(strategy, tuple | list) or not all(type(n) is int and n > 0 for n in strategy):
        raise UsageError(f"a strategy is a Layout, a tuple of positive counts, or None; got {strategy!r}")
    spare = dict(zip(grid.mesh().mesh_dim_names or (), grid.device_matrix, strict=False))
    dimensions: list[list[str]] = []
    for parts in strategy:
        dimensions.append([])
        for axis, length in list(spare.items()):
            if parts % length == 0 and length > 1:
                dimensions[-1].append(axis)
                parts //= spare.pop(axis)
        if parts > 1:
            raise UsageError(
                f"a grid of {grid.device_matrix} ranks cannot cut a tensor into {strategy} parts"
            )
    return grid(*dimensions)


def _place(values: Sequence[Any], strategies: Sequence[Strategy], grid: Layout, what: str) -> list[Any]:
    if len(values) != len(strategies):
        raise UsageError(f"{what} has {len(strategies)} entries, for {len(values)} positional values")
    placed = []
    for value, strategy in zip(values, strategies, strict=True):
        if isinstance(value, torch.Tensor):
            value = _layout(strategy, grid, value.ndim).distribute(value)
        elif strategy is not None:
            raise UsageError(
                f"{what} has a layout for a {type(value).__name__}. Give None for what is no tensor."
            )
        placed.append(value)
    return placed


def _shard_parameters(module: nn.Module, plan: dict[str, Strategy], grid: Layout, first: Initializer) -> None:
    parameters = dict(module.named_parameters(remove_duplicate=False))
    if unknown := sorted(plan.keys() - parameters.keys()):
        raise UsageError(f"the module has no parameter {unknown[0]!r}. It has {list(parameters)!s:.300}.")
    layouts: dict[int, Layout] = {}
    for name, strategy in plan.items():
        layout = _layout(strategy, grid, parameters[name].ndim)
        layout.check(parameters[name].shape)
        if layouts.setdefault(id(parameters[name]), layout) != layout:
            raise UsageError(f"{name!r} is tied to a parameter with another layout")
    device, made = group_ops.default_device(), {}
    for name, parameter in parameters.items():
        if isinstance(parameter, DTensor) and id(parameter) not in layouts:
            continue  # an inner module has been sharded already
        if id(parameter) not in made:
            layout = layouts.get(id(parameter)) or grid(*[None] * parameter.ndim)
            data = parameter.detach() if parameter.is_meta else parameter.detach().to(device)
            made[id(parameter)] = nn.Parameter(layout.distribute(data), parameter.requires_grad)
        setattr(*owner(module, name), made[id(parameter)])
    first.materialize(module, device)
    for parameter in made.values():
        if parameter.requires_grad:  # A gradient can come as unsummed parts, which is no use to an optimizer.
            placements = cast(DTensor, parameter).placements
            parameter.register_hook(functools.partial(DTensor.redistribute, placements=placements))


def _like(container: Any, items: list[Any]) -> Any:
    return container._make(items) if hasattr(container, "_make") else type(container)(items)


def _map(value: Any, change: Callable[[torch.Tensor], Any]) -> Any:
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, tuple | list) and not isinstance(value, torch.Size):
        return _like(value, [_map(item, change) for item in value])
    if isinstance(value, dict):
        return type(value)({key: _map(item, change) for key, item in value.items()})
    return value


class _PlainIsReplicated(TorchFunctionMode):
    """Treats a plain tensor as a replicated DTensor when an operation mixes the two, as with a mask."""

    def __init__(self, mesh: DeviceMesh) -> None:
        super().__init__()
        self._mesh = mesh

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kinds: set[bool] = set()
        _map((args, kwargs), lambda tensor: kinds.add(isinstance(tensor, DTensor)))
        if len(kinds) > 1:
            args, kwargs = _map((args, kwargs), self._replicated)
        return func(*args, **kwargs or {})

    def _replicated(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor if isinstance(tensor, DTensor) else DTensor.from_local(tensor, self._mesh)
