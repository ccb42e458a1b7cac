"""Layouts, `shard`, first values, replicas, the deduplicated load and strategy files."""

import itertools
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

import endospore as es
from endospore import compat
from endospore.formats.mindspore.strategy import axes_of
from endospore.formats.mindspore.tensor_layout import TensorLayout
from endospore.parallel import (
    Layout,
    ParallelConfig,
    broadcast_parameters,
    deduplicated_load,
    load_deduplicated,
    parallelize,
    redundancy,
    save_strategy,
    shard,
)
from endospore.pytorch.state.training import local
from tests.checkpoint.helpers import bits, flip, shards, world
from tests.parallel.models import PLAN, Transformer, loss_fn, make_optimizer, train

GRID = Layout((2, 2), ("dp", "tp"))
CONFIGS = {
    "dp": ParallelConfig(),
    "tp": ParallelConfig(tensor=2, plan=PLAN),
    "tp and shards": ParallelConfig(tensor=2, plan=PLAN, optimizer_shards=2),
    "pp": ParallelConfig(pipeline=2),
    "pp and shards": ParallelConfig(pipeline=2, optimizer_shards=2, schedule="zero_bubble_v"),
}


def test_a_layout_is_described_as_mindspore_describes_it():
    grid = Layout((2, 2, 2), ("dp", "sp", "mp"))
    assert grid(("dp", "mp"), "None").to_dict() == {
        "device_matrix": (2, 2, 2),
        "tensor_map": ((2, 0), -1),
        "interleaved_parallel": False,
        "alias_name": ("dp", "sp", "mp"),
        "rank_list": list(range(8)),
    }
    assert grid.dimensions is None and grid("dp", None) == grid("dp", "None")


@pytest.mark.parametrize(
    "make",
    [
        lambda: Layout((2, 2), ("a",)),
        lambda: Layout((2, 0), ("a", "b")),
        lambda: Layout((2, 2), "ab"),
        lambda: Layout((2, 2), ("a", "a")),
        lambda: Layout((2,), ("None",)),
        lambda: Layout((2, 2), ("interleaved_parallel", "a")),
        lambda: Layout((2,), ("a",), [0, 0]),
        lambda: GRID("dp", ("tp", "dp")),
        lambda: GRID("pp"),
        lambda: GRID.placements,
        lambda: GRID("dp").distribute(torch.ones(2, 2)),
        lambda: GRID(("dp", "tp")).distribute(torch.ones(6)),
        lambda: GRID("dp").distribute(torch.ones(2)),
    ],
)
def test_a_bad_layout_is_refused(make):
    with pytest.raises(es.UsageError):
        make()


def every_layout(rank):
    """MindSpore's slice arithmetic, which the format tests check against its files, is the oracle."""
    whole = torch.arange(96.0).view(8, 12)
    entries = [None, "dp", "tp", ("dp", "tp"), ("tp", "dp")]
    layouts = [
        GRID(a, b) for a, b in itertools.product(entries, repeat=2) if not (a and b) or {a, b} == {"dp", "tp"}
    ]
    for order in ([0, 1, 2, 3], [0, 2, 1, 3]):
        previous = whole
        for layout in random.Random(0).sample(layouts, len(layouts)):
            layout = Layout((2, 2), ("dp", "tp"), order)(*layout.dimensions)
            oracle = TensorLayout((2, 2), axes_of(layout.to_dict()["tensor_map"]))
            (region,) = oracle.regions((8, 12), order.index(rank))
            for placed in (layout.distribute(whole), layout.distribute(previous)):
                assert torch.equal(placed.to_local(), whole[region.index]), layout
                assert torch.equal(placed.full_tensor(), whole), layout
            previous = placed

    fused = Layout((4, 3), ("tp", "interleaved_parallel"))(None, ("interleaved_parallel", "tp")).distribute(
        whole
    )
    assert torch.equal(fused.to_local(), whole[:, rank::4])
    assert Layout((2,), ("tp",))("tp").distribute(whole[0]).to_local()[0] == 6 * (rank % 2)
    assert Layout((2,), ("tp",), [1, 3])("tp").distribute(whole[0]).to_local().numel() == 6 * (rank % 2)
    with pytest.raises(es.UsageError, match="rise along every axis"):
        Layout((4,), ("tp",), [3, 2, 1, 0]).mesh()


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 12), nn.Linear(12, 8)
        self.register_buffer("gate", torch.linspace(0, 1, 12))

    def forward(self, x, power=1):
        return self.down(self.up(x).relu() * self.gate * torch.full((12,), 2.0)) ** power


def sharded_calls(rank):
    torch.manual_seed(0)
    x, y = torch.randn(8, 8, requires_grad=True), torch.randn(8, 4)
    product = shard(torch.matmul, [(2, 2), (2, 1)], [(1, 4)])(x, y)
    assert product.to_local().shape == (8, 1)
    torch.testing.assert_close(product.full_tensor(), x @ y)
    assert torch.equal(shard(torch.roll, [None, None])(y, 3), y.roll(3))

    def build():
        torch.manual_seed(1)
        return nn.Sequential(nn.Linear(8, 8), Gated())

    plan = {"up.weight": GRID("tp", None), "up.bias": GRID("tp"), "down.weight": (1, 2)}
    reference, model = build(), build()
    assert shard(model[1], [GRID("dp", None)], parameter_plan=plan) is model[1]
    assert model[1].up.weight.to_local().shape == (6, 8)
    for net in (reference, model):
        optimizer = torch.optim.Adam(net.parameters(), lr=0.1, eps=1e-3)
        for _ in range(2):
            optimizer.zero_grad()
            net(x).square().mean().backward()
            optimizer.step()
    for ours, expected in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(ours.full_tensor() if isinstance(ours, DTensor) else ours, expected)

    with torch.device("meta"):
        deferred, whole = nn.Linear(8, 12), nn.Linear(8, 12)
    shard(deferred, [None], parameter_plan={"weight": GRID(("tp", "dp"), None)})
    assert torch.equal(deferred.weight.full_tensor(), parallelize_alone(whole).weight)
    for wrong in ({"typo": (1, 1)}, {"weight": (3, 1)}, {"weight": GRID("tp")}):
        with pytest.raises(es.UsageError):
            shard(nn.Linear(4, 4), [None], parameter_plan=wrong)
    with pytest.raises(es.UsageError, match="1 entries, for 2"):
        shard(torch.add, [None])(y, y)


def parallelize_alone(model, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "is_initialized", lambda: False)
        return parallelize(model, **options).module


def test_layouts_and_shard_on_four_ranks():
    world(4, lambda rank: (every_layout(rank), sharded_calls(rank)))


def on_meta(width=128):
    with torch.device("meta"):
        return Transformer(width)


def small_embeddings(module):
    if isinstance(module, nn.Embedding):
        nn.init.trunc_normal_(module.weight, std=0.02, a=-0.04, b=0.04)
        module.weight[1].zero_()


def test_first_values_follow_the_modules_and_the_seed():
    model = parallelize(on_meta(256), init=small_embeddings).module
    up, words = model.blocks[0].mlp[0].weight, model.words.weight
    assert up.abs().max() <= 1 / 16 and up.std().item() == pytest.approx(1 / 16 / 3**0.5, rel=0.02)
    assert not torch.equal(up[:256], up[256:]) and not torch.equal(up, model.blocks[1].mlp[0].weight)
    assert words is model.head.weight and words.abs().max() <= 0.04 and not words[1].any()
    assert words.std().item() == pytest.approx(0.0171, rel=0.05)
    assert model.norm.weight.eq(1).all() and up.requires_grad
    assert torch.equal(up, parallelize(on_meta(256)).module.blocks[0].mlp[0].weight)
    assert not torch.equal(up, parallelize(on_meta(256), seed=1).module.blocks[0].mlp[0].weight)


def test_stock_layers_get_their_values_and_others_are_refused():
    with torch.device("meta"):
        stock = nn.ModuleList(
            [nn.MultiheadAttention(8, 2), nn.BatchNorm1d(3), nn.LSTM(2, 3), nn.Conv2d(2, 2, 3)]
        )
        custom = nn.ParameterDict({"gain": nn.Parameter(torch.ones(3))})
    parallelize(stock)
    assert (
        not stock[0].out_proj.bias.any()
        and stock[0].in_proj_weight.all()
        and stock[1].running_var.eq(1).all()
    )
    assert stock[2](torch.ones(1, 2))[0].isfinite().all()
    with pytest.raises(es.UsageError, match="nothing gives values to 'gain'"):
        parallelize(custom)
    with pytest.raises(es.UsageError, match="one part at a time"):
        parallelize(on_meta(), init=lambda m: isinstance(m, nn.Linear) and nn.init.orthogonal_(m.weight))
    parallelize(custom, init=lambda module: module["gain"].copy_(torch.arange(3)))
    assert custom["gain"].tolist() == [0, 1, 2]


def first_values_and_strategies(rank, folder):
    whole = parallelize_alone(on_meta(), init=small_embeddings)
    if rank == 0:
        es.save(whole, folder / "whole", local=True)
    for label, config in CONFIGS.items():
        module = parallelize(on_meta(), config, init=small_embeddings).module
        state = {name.removeprefix("module."): value for name, value in module.state_dict().items()}
        for name, value in state.items():
            assert torch.equal(value.full_tensor() if label != "dp" else value, whole.get_parameter(name)), (
                name
            )
        strategy = folder / f"{label}{'.json' if 'shards' in label else '.ckpt'}"
        save_strategy(module, strategy)
        es.convert(folder / "whole", folder / f"{label} {rank}", target_strategy=strategy, rank=rank)
        (file,) = (folder / f"{label} {rank}").glob("rank_*/*.ckpt")
        cut = es.load(file, arrays="numpy")
        assert cut.keys() == state.keys()
        assert all(np.array_equal(cut[name], local(value)) for name, value in state.items())
        from_file, live = compat.get_parameter_redundancy(strategy), redundancy(module)
        if label == "pp":  # A strategy file knows nothing of ties between stages.
            assert (from_file.pop("words.weight"), live.pop("words.weight")) == (
                ((0, 1), (2, 3)),
                ((0, 1, 2, 3),),
            )
        assert from_file == live

    uneven = parallelize(nn.Linear(3, 7), ParallelConfig(optimizer_shards=4)).module
    save_strategy(uneven, folder / "uneven.json")
    assert compat.build_searched_strategy(folder / "uneven.json")["weight"].param_split_shape == (2, 2, 2, 1)
    with pytest.raises(es.UsageError, match="cannot describe"):
        save_strategy(parallelize(nn.Linear(3, 2), ParallelConfig(optimizer_shards=4)).module, folder / "x")


def test_meta_models_start_alike_and_strategy_files_cut_as_the_ranks_do(tmp_path):
    world(4, first_values_and_strategies, tmp_path)


def everything(state):
    moments = [value for entry in state["optimizer"].state.values() for value in entry.values()]
    return [bits(local(tensor)) for tensor in (*state["model"].state_dict().values(), *moments)]


def replicas_and_loads(rank, folder):
    model = parallelize(Transformer(), CONFIGS["tp"]).module
    groups = redundancy(model)
    assert groups["blocks.0.mlp.0.weight"] == ((0, 2), (1, 3)) and groups["norm.bias"] == ((0, 1, 2, 3),)
    for parameter in model.parameters():
        parameter.to_local().detach().fill_(-0.0 if rank == 0 else rank)
    broadcast_parameters(model)
    assert compat.get_parameter_redundancy(model) == groups
    with pytest.raises(es.UsageError, match="Shard the network first"):
        compat.parameter_broadcast(model, {"blocks.0.mlp.0.weight": [[4], [-1, -1]]}, rank)
    compat.parameter_broadcast(model, {"blocks.0.mlp.0.weight": [[2, 2], [0, -1]]}, rank)
    assert bits(model.norm.bias.to_local()) == bits(torch.full((16,), -0.0))
    assert model.blocks[0].mlp[0].weight.to_local().eq(rank % 2).all()

    parallel = parallelize(Transformer(), CONFIGS["tp and shards"], loss_fn=loss_fn)
    state = {"model": parallel.module, "optimizer": make_optimizer(parallel.module), "step": 1}
    train(parallel, state["optimizer"], [0])
    es.save(state, folder / "saved")

    counted, read = [], deduplicated_load._SharedRestore._read
    deduplicated_load._SharedRestore._read = lambda self, parts: (
        counted.extend(p.nbytes for p in parts.values()),
        read(self, parts),
    )[1]
    deduplicated_load._PIECE_BYTES, totals = 512, {}
    for label, config in CONFIGS.items():
        modules = [parallelize(Transformer(), config).module for _ in range(2)]
        ours, plain = ({"model": m, "optimizer": make_optimizer(m), "step": 0} for m in modules)
        counted.clear()
        load_deduplicated(ours, folder / "saved")
        es.load_into(plain, folder / "saved", collective=True)
        assert everything(ours) == everything(plain) and ours["step"] == 1
        totals[label] = sum(counted)

    with pytest.raises(es.EndosporeError, match="shape"):
        load_deduplicated({"model": Transformer(8 if rank == 2 else 16)}, folder / "saved", select="model")
    if rank == 0:
        flip(shards(folder / "saved")[1], -9)
    dist.barrier()
    with pytest.raises(es.EndosporeError, match=r"damaged|CRC"):
        load_deduplicated(ours, folder / "saved")
    return totals


def test_replicas_are_made_equal_and_each_slice_is_read_once(tmp_path):
    totals = world(4, replicas_and_loads, tmp_path)
    with es.open(tmp_path / "saved") as checkpoint:
        stored = sum({tensor.name: tensor.nbytes for tensor in checkpoint.values()}.values())
    for label in CONFIGS:
        assert sum(rank[label] for rank in totals) == stored, label
    assert max(rank["dp"] for rank in totals) < 0.3 * stored
