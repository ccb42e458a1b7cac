"""From observations to verdicts, and from a script's variables to observations."""

import copy
import random
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from endospore.drill import FAULTS, DrillConfig, state_checksums
from endospore.drill.series import schedule
from endospore.drill.verdicts import (
    Comparison,
    Moment,
    Observation,
    TrialVerdict,
    check_repeatable,
    judge,
    looks_exact,
)
from endospore.errors import UsageError

STATES = ("batch", "generator.numpy", "generator.python", "model.weight", "notes.elapsed")
VARIABLES = ("average", "losses", "began", "best")


def trace(apart=(), steps=6, salt=1):
    """Two ranks. On rank 1, each name in `apart` has other values from the given step on."""

    def checksums(names, rank, step):
        usual = {name: 0 if name == "generator.numpy" else 10 * step for name in names}
        return {n: v + salt * (rank == 1 and step >= dict(apart).get(n, 99)) for n, v in usual.items()}

    def observe(rank, step):
        return Observation(
            moment=Moment(1, step, False),
            states=checksums(STATES, rank, step),
            variables=checksums((*VARIABLES, *["temporary"] * (step > 1)), rank, step),
            stateful=["average"],
            restored=["best"],
        )

    return {rank: {o.moment: o for o in (observe(rank, n) for n in range(1, steps + 1))} for rank in (0, 1)}


def verdict(faulted, again=(), ignored=(), **options):
    faulted = Comparison(trace(), trace(faulted, **options), ignored)
    again = Comparison(trace(), trace(again, salt=2), ignored)
    assert not looks_exact(faulted)
    return judge(TrialVerdict(strikes=(), outcome="exact"), faulted, again), check_repeatable(again)


def test_what_differs_from_the_start_or_is_ignored_or_is_a_temporary_does_not_count():
    apart = {"generator.python": 1, "began": 1, "temporary": 3, "notes.elapsed": 2}
    assert looks_exact(Comparison(trace(), trace(apart), ["notes"]))
    assert looks_exact(Comparison(trace(), trace(apart), ["*.elapsed"]))
    assert not looks_exact(Comparison(trace(), trace(apart), ["note"]))


def test_suspects_are_the_steady_variables_that_differed_by_the_divergence():
    found, unrepeatable = verdict(
        {"model.weight": 4, "losses": 3, "best": 3, "began": 2, "average": 5}, {"began": 2}
    )
    assert (found.outcome, found.suspects, unrepeatable) == ("differs", ["losses"], None)
    divergence = found.divergence
    assert (divergence.step, divergence.ranks, divergence.names) == (4, [1], ["model.weight"])


def test_an_unprotected_object_is_a_finding_even_with_no_effect_and_a_plain_value_is_a_note():
    found = verdict({"average": 3, "losses": 4})[0]
    assert (found.outcome, found.divergence.step, found.suspects) == ("differs", 3, ["average"])
    found = verdict({"losses": 4, "began": 2}, {"began": 2})[0]
    assert (found.outcome, found.drifted) == ("exact", ["losses"])


@pytest.mark.parametrize("steps", [4, 8])
def test_ending_at_another_step_is_a_divergence(steps):
    assert verdict({}, steps=steps)[0].divergence.names == ["the number of steps"]


def test_a_script_that_is_not_repeatable_is_not_blamed_for_unprotected_state():
    apart = {"generator.python": 1, "generator.numpy": 1, "model.weight": 3}
    found, unrepeatable = verdict(apart, apart)
    assert (found.outcome, found.divergence) == ("survived", None)
    assert (unrepeatable.divergence.step, unrepeatable.unseeded) == (3, ["generator.python"])


def test_faults_are_placed_inside_the_run():
    def placed(steps, validations=(), **options):
        return [
            [s.step for s in trial]
            for trial in schedule(DrillConfig(script="", **options), steps, 2, validations)
        ]

    assert placed(20, faults=("kill", "nan", "kill")) == [[11], [11]]
    assert placed(2, faults=("kill",)) == [[1]]
    for steps in range(len(FAULTS) + 1, 60):
        (together,) = placed(steps, together=True)
        assert len(set(together)) == len(FAULTS) - 1 and 1 <= min(together) < max(together) < steps
    assert placed(20, [0, 4, 8, 20], faults=("kill-validation",)) == [[8]]
    for options in ({"faults": ("kill-validation",)}, {"at": 20}, {"at": 12, "together": True}, {"rank": 2}):
        with pytest.raises(UsageError):
            placed(20, **options)


class Average:
    def __init__(self, model):
        self.model, self.shadow, self.updates = model, copy.deepcopy(model), 0
        self.itself = self


def test_variables_are_found_through_the_scripts_own_objects():
    model = nn.Linear(2, 2)
    held = SimpleNamespace(wrapper=nn.Sequential(model), data=torch.zeros(2 << 20), names=["a"] * 20_000)
    average, parts = Average(model), [random.Random(0), {"best": 1.0}]
    before, stateful = state_checksums.of_variables([{"model": model}])
    assert set(stateful) == {"average.shadow", "parts.0"}
    assert not any(name.startswith(("model", "held", "average.model")) for name in before), held
    average.shadow.bias.data[0] += 1
    average.updates, parts[1]["best"] = 1, 0.5
    after = state_checksums.of_variables([{"model": model}])[0]
    assert {name for name in before if before[name] != after[name]} == {
        "average.shadow",
        "average.updates",
        "parts.1",
    }, (average, parts)  # Only variables that are still in use count.


def test_a_batch_of_any_kind_is_told_from_another():
    @dataclass
    class Sample:
        tokens: torch.Tensor
        handle: object

    def checksum(value):
        return state_checksums.of_batches([{"sample": Sample(value, object()), "tags": {"a", "b"}}])

    grid = torch.arange(6).reshape(2, 3)
    assert checksum(grid) == checksum(grid.T.contiguous().T)
    others = (grid, grid.flip(0), grid.reshape(3, 2), grid.bfloat16(), grid[:0], grid[0, 0])
    assert len({checksum(value)["batch"] for value in others}) == len(others)
