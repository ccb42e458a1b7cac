import copy
import itertools
import random
from pathlib import Path

import pytest
import torch
from torch import nn

import endospore as es
from endospore.parallel import Costs, ParallelConfig, Plan, find_plan, parallelize
from endospore.parallel.dataflow import Dataflow
from endospore.parallel.plan_search import _Search
from tests.checkpoint.helpers import world
from tests.parallel.models import Transformer, batch

FIXTURE = Path(__file__).parents[1] / "fixtures" / "plan-v1.json"


def mlp(width=4096, between=nn.GELU):
    with torch.device("meta"):
        return nn.Sequential(nn.Linear(width, 4 * width), between(), nn.Linear(4 * width, width))


def plan_for(model, rows=4096, **options):
    return find_plan(model, torch.empty(rows, model[0].in_features, device="meta"), ranks=2, **options)


def test_a_large_mlp_is_cut_by_column_and_then_by_row():
    plan = plan_for(mlp())
    assert plan.styles == {"0": "column", "2": "row"}
    assert "stays cut on the way to 2" in plan.explain() and "sums once" in plan.explain()


def test_a_small_mlp_stays_whole_until_memory_runs_out():
    free = plan_for(mlp(64), rows=8)
    assert set(free.styles.values()) == {"whole"} and "would add" in free.explain()
    tight = plan_for(mlp(64), rows=8, memory_bytes=0.6 * free.memory_bytes)
    assert tight.styles == {"0": "column", "2": "row"} and tight.memory_bytes <= 0.6 * free.memory_bytes
    with pytest.raises(es.UsageError, match="the smallest needs"):
        plan_for(mlp(64), rows=8, memory_bytes=1000)


def test_the_machine_and_the_options_change_the_plan():
    assert set(plan_for(mlp(), rows=64, costs=Costs(bytes_per_s=1e8)).styles.values()) == {"whole"}
    assert plan_for(mlp(64), rows=8, cut_all=True).styles == {"0": "column", "2": "row"}
    assert "aligned" in plan_for(mlp(64), rows=8, cut_all=True, align=256).explain()


@pytest.mark.parametrize(
    "between", [lambda: nn.Softmax(-1), lambda: nn.LayerNorm(256), lambda: nn.PReLU(256)]
)
def test_features_are_not_left_cut_where_they_meet(between):
    styles = plan_for(mlp(64, between), rows=8, cut_all=True).styles
    assert set(styles.values()) <= {"column_gather", "row_scatter"}


def test_attention_is_cut_by_heads_only_if_it_counts_its_heads_itself():
    for heads, styles in [(None, ["column"] * 3 + ["row"]), (4, None)]:
        plan = find_plan(Transformer(heads=heads), batch(0)[0], ranks=2, cut_all=True)
        found = [plan.styles[f"blocks.1.attention.{name}"] for name in ("query", "key", "value", "out")]
        assert found == styles if styles else "column" not in found
        assert plan.styles["head"] == "whole" and "tied" in plan.reasons["head"]


def test_planning_leaves_the_model_and_the_generator_as_they_were():
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 4))
    x, before = torch.rand(5, 4), copy.deepcopy(model.state_dict())
    state = torch.get_rng_state()
    find_plan(model, x, ranks=2)
    assert torch.equal(state, torch.get_rng_state()) and model[2].training
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("seed", range(6))
def test_no_other_plan_for_a_chain_is_faster_within_the_limit(seed):
    dice = random.Random(seed)
    widths = [dice.choice([64, 256, 1024]) for _ in range(5)]
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(a, b) for a, b in itertools.pairwise(widths)))
    x, costs = torch.empty(32, widths[0], device="meta"), Costs(flops_per_s=10 ** dice.uniform(12, 14))
    search = _Search(Dataflow(model, [x], {}), 2, costs, False, 1)
    base = search.flow.activation_bytes + search.state_bytes(model)
    limit, times = base * dice.uniform(0.6, 1), []
    for styles in itertools.product(["whole", "column", "row", "column_gather", "row_scatter"], repeat=4):
        if all((a == "column") == (b == "row") for a, b in itertools.pairwise(["whole", *styles, "whole"])):
            choices = [search._cost(str(at), style) for at, style in enumerate(styles)]
            if base + sum(choice.memory for choice in choices) <= limit:
                times.append(sum(choice.time for choice in choices))
    assert find_plan(model, x, ranks=2, memory_bytes=limit, costs=costs).step_s == pytest.approx(min(times))


def run_plans(rank):
    for heads in (None, 4):
        torch.manual_seed(0)
        model, tokens = Transformer(heads=heads), batch(0)[0]
        expected = model(tokens)
        config = ParallelConfig(tensor=2, plan=find_plan(model, tokens, ranks=2, cut_all=True))
        torch.testing.assert_close(parallelize(model, config).predict(tokens), expected)


def test_found_plans_compute_what_the_model_does():
    world(2, run_plans)


def test_a_model_on_the_meta_device_may_look_at_values():
    with torch.device("meta"):
        model = mlp()
    model.register_forward_pre_hook(lambda _, inputs: inputs[0] if inputs[0].isfinite().all() else None)
    assert plan_for(model).styles == plan_for(mlp()).styles


def test_a_plan_survives_its_file(tmp_path):
    plan = plan_for(mlp())
    plan.save(tmp_path / "plan.json")
    assert Plan.load(tmp_path / "plan.json") == plan == copy.deepcopy(plan)
    assert Plan.load(FIXTURE).styles == plan.styles
    assert Plan({"0": "row"}, reasons={"0": "\x1b[2J"}).explain().endswith(r"\x1b[2J")
    with pytest.raises(es.UsageError, match="made for 2 ranks"):
        parallelize(mlp(8), ParallelConfig(plan=plan))
    for old, new in [
        ('"version": 1', '"version": 2'),
        ('"row"', '"rows"'),
        ('"ranks"', '"rank"'),
        ("}\n", ""),
    ]:
        (tmp_path / "plan.json").write_text(FIXTURE.read_text().replace(old, new))
        with pytest.raises(es.CheckpointError, match=r"plan\.json"):
            Plan.load(tmp_path / "plan.json")
