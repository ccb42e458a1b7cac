"""What a job brings back, and what it makes of a script that was edited. Every job runs in this process."""

import copy
import math
import shutil
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
from torch.optim import lr_scheduler as lrs
from torch.optim.swa_utils import AveragedModel
from torch.utils._pytree import tree_map

import endospore as es
import endospore.train
from endospore.errors import MismatchError, UnsupportedValueError
from endospore.pytorch.state.serialization import Packer, unpack
from endospore.recovery.protocol.replica_sets import ReplicaSets
from endospore.recovery.state import records
from endospore.recovery.state.registry import Registry

DATA = list(torch.linspace(-1, 1, 32).view(4, 2, 4))


def net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))


def update(model, optimizer, batch):
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()


def weights(model):
    return [parameter.tolist() for parameter in model.parameters()]


def train(folder, total, schedule=lambda optimizer: None, kind=torch.optim.SGD, cut_at=0, **settings):
    """Returns the settings with which each step was made, and the weights."""
    with es.Job(folder) as job:
        job.ignore("seen", "total")
        model = net()
        optimizer = kind(model.parameters(), **{"lr": 0.1, **settings})
        scheduler, seen = schedule(optimizer), {}
        for step in job.steps(DATA, total=total):
            with step:
                seen[step.number] = {k: v for k, v in optimizer.param_groups[0].items() if k != "params"}
                update(model, optimizer, step.batch)
                if step.number == cut_at:
                    optimizer.param_groups[0]["lr"] /= 4
                if scheduler:
                    scheduler.step(*[1.0] * isinstance(scheduler, lrs.ReduceLROnPlateau))
    return seen, weights(model)


def changes(caplog):
    return [line.partition("checkpoint: ")[2] for line in caplog.messages if "changed since" in line]


def warm_then_cosine(optimizer, n):
    parts = [lrs.LinearLR(optimizer, 0.1, total_iters=n // 5), lrs.CosineAnnealingLR(optimizer, n)]
    return lrs.SequentialLR(optimizer, parts, [n // 5])


SCHEDULES = {
    "T_max": lrs.CosineAnnealingLR,
    "step_size": lambda o, n: lrs.StepLR(o, n // 5),
    "function": lambda o, n: lrs.LambdaLR(o, lambda at: 1 - at / n),
    "milestones": warm_then_cosine,
    "total_steps": lambda o, n: lrs.OneCycleLR(o, o.defaults["lr"], total_steps=n),
    "schedulers.1.T_max": lambda o, n: lrs.ChainedScheduler(
        [lrs.ExponentialLR(o, 0.9), lrs.CosineAnnealingLR(o, n)]
    ),
    "T_0": lambda o, n: lrs.CosineAnnealingWarmRestarts(o, n // 5, 2),
    "patience": lambda o, n: lrs.ReduceLROnPlateau(o, patience=n),
    "StepLR -> ExponentialLR": lambda o, n: lrs.StepLR(o, 2) if n == 10 else lrs.ExponentialLR(o, 0.9),
    "StepLR -> none": lambda o, n: lrs.StepLR(o, 2) if n == 10 else None,
}


@pytest.mark.parametrize("setting", SCHEDULES)
def test_a_new_rate_and_schedule_take_effect_and_the_same_ones_change_nothing(tmp_path, caplog, setting):
    old, new = (lambda o: SCHEDULES[setting](o, 10)), (lambda o: SCHEDULES[setting](o, 20))
    train(tmp_path, 3, old, momentum=0.9)
    assert train(tmp_path, 6, old, momentum=0.9)[1] == train(None, 6, old, momentum=0.9)[1]
    assert not changes(caplog)
    edited = {"lr": 0.01, "momentum": 0.9, "weight_decay": 0.5}
    seen = train(tmp_path, 9, new, **edited)[0] | train(tmp_path, 12, new, **edited)[0]
    assert seen == {number: used for number, used in train(None, 12, new, **edited)[0].items() if number > 6}
    (line,) = changes(caplog)
    assert setting in line and "optimizer.lr: " in line and "optimizer.weight_decay: 0 -> 0.5" in line


@pytest.mark.parametrize(
    ("schedule", "options", "rate"),
    [
        (lambda o: None, {"cut_at": 2}, 0.01 / 4),
        (lambda o: lrs.StepLR(o, 3, 0.5), {"cut_at": 2}, 0.01 / 8),
        (lambda o: lrs.ReduceLROnPlateau(o, patience=2, factor=0.5), {}, 0.01 / 2),
    ],
)
def test_cuts_that_the_run_has_made_apply_to_the_new_rate(tmp_path, schedule, options, rate):
    train(tmp_path, 4, schedule, **options)
    assert train(tmp_path, 5, schedule, lr=0.01, **options)[0][5]["lr"] == pytest.approx(rate)


def test_what_cannot_be_honoured_stops_with_its_name_and_leaves_the_run_as_it_was(tmp_path):
    def cycle(n):
        return lambda optimizer: lrs.OneCycleLR(optimizer, 0.1, total_steps=n)

    train(tmp_path, 8, cycle(20), torch.optim.Adam)
    for words, schedule, options in [
        ("optimizer.amsgrad", cycle(20), {"kind": torch.optim.Adam, "amsgrad": True}),
        ("saved as Adam", cycle(20), {}),
        ("scheduler.total_steps: 20 -> 5", cycle(5), {"kind": torch.optim.Adam}),
    ]:
        with pytest.raises(MismatchError, match=f"{words}.*load_into"):
            train(tmp_path, 10, schedule, **options)
    assert (
        train(tmp_path, 10, cycle(20), torch.optim.Adam)[1] == train(None, 10, cycle(20), torch.optim.Adam)[1]
    )


def test_a_trainer_takes_a_new_rate_and_length(tmp_path):
    def fit(folder, rate, length, epochs):
        model = net()
        optimizer = torch.optim.SGD(model.parameters(), rate)
        scheduler = lrs.CosineAnnealingLR(optimizer, length)
        options = {"optimizer": optimizer, "scheduler": scheduler, "device": "cpu", "folder": folder}
        es.train.Trainer(model, loss_fn=nn.MSELoss(), **options).fit(
            [(x, x[:, :1]) for x in DATA], epochs=epochs
        )
        return optimizer.param_groups[0]["lr"]

    fit(tmp_path / "edited", 0.1, 10, 2)
    assert fit(tmp_path / "edited", 0.01, 30, 3) == fit(tmp_path / "fresh", 0.01, 30, 3)


def test_a_checkpoint_without_its_set_up_still_takes_a_new_schedule(tmp_path, caplog, monkeypatch):
    encode = records.encode
    with monkeypatch.context() as patch:
        patch.setattr(records, "encode", lambda r: (r.entries.pop("setup", None), encode(r))[1])
        train(tmp_path / "run", 4, lambda o: lrs.CosineAnnealingLR(o, 10))
    shutil.copytree(tmp_path / "run", tmp_path / "same")
    train(tmp_path / "same", 6, lambda o: lrs.CosineAnnealingLR(o, 10))
    seen, fresh = (
        train(f, 6, lambda o: lrs.CosineAnnealingLR(o, 20), lr=0.01)[0] for f in (tmp_path / "run", None)
    )
    assert seen == {5: fresh[5], 6: fresh[6]}
    assert changes(caplog) == ["optimizer.lr: 0.1 -> 0.01; scheduler.T_max: 10 -> 20"]


class Shadow:
    def __init__(self, model):
        self.values = [parameter.detach().clone() for parameter in model.parameters()]

    def state_dict(self):
        return {"values": copy.deepcopy(self.values)}

    def load_state_dict(self, state):
        self.values = state["values"]

    def parameters(self):
        return self.values


@pytest.mark.parametrize("make", [AveragedModel, copy.deepcopy, Shadow])
def test_a_new_average_starts_from_the_resumed_weights_and_may_be_dropped_again(tmp_path, caplog, make):
    reached = train(tmp_path, 3)[1]
    with es.Job(tmp_path) as job:
        model = net()
        optimizer, average = torch.optim.SGD(model.parameters(), 0.1), make(model)
        for step in job.steps(DATA, total=4):
            with step:
                assert (step.number, weights(average)) == (4, reached)
                update(model, optimizer, step.batch)
    assert train(tmp_path, 6)[1] == train(None, 6)[1]
    assert changes(caplog) == [
        "average is new, and starts from the resumed weights",
        "average is no longer used",
    ]


def test_found_state_that_no_longer_fits_names_the_way_on(tmp_path):
    def run(width, total, *ignored):
        with es.Job(tmp_path) as job:
            job.ignore(*ignored)
            probe = nn.Linear(4, width)
            for step in job.steps(DATA, total=total):
                with step:
                    probe(step.batch)
        return step.number

    run(2, 2)
    with pytest.raises(MismatchError, match=r"job.ignore\('probe'\)"):
        run(3, 4)
    assert run(3, 4, "probe") == 4


class Halves(torch.Tensor):
    """Holds its values in 16 bits, as an 8-bit optimizer's state does in 8."""

    def __new__(cls, codes, scale):
        return cls._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32)

    def __init__(self, codes, scale):
        self.codes, self.scale = codes, scale

    def __tensor_flatten__(self):
        return ["codes"], [self.scale]

    @classmethod
    def __tensor_unflatten__(cls, parts, context, size, stride):
        return cls(parts["codes"], *context)

    @classmethod
    def __torch_dispatch__(cls, function, types, args, kwargs=None):
        return function(*tree_map(lambda t: t.codes * t.scale if type(t) is cls else t, args), **kwargs or {})


class Momentum(torch.optim.Optimizer):
    def __init__(self, parameters, lr, make=lambda p: Halves(torch.zeros_like(p).half(), 0.5)):
        super().__init__(parameters, {"lr": lr})
        self.make = make

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            state = self.state[parameter].setdefault("momentum", self.make(parameter))
            if isinstance(state, Halves):
                parameter -= 0.1 * state.codes.mul_(0.9).add_(parameter.grad) * state.scale


def test_optimizer_state_of_a_tensor_subclass_resumes(tmp_path):
    train(tmp_path, 3, kind=Momentum)
    assert train(tmp_path, 6, kind=Momentum)[1] == train(None, 6, kind=Momentum)[1]


class Curve(lrs.LRScheduler):
    """Its `state_dict` has a function in it."""

    def __init__(self, optimizer):
        self.rate = lambda step: 0.1 / (1 + step)
        super().__init__(optimizer)

    def get_lr(self):
        return [self.rate(self.last_epoch)]


@pytest.mark.parametrize("schedule", [Curve, lambda o: lrs.SequentialLR(o, [lrs.LinearLR(o), Curve(o)], [1])])
def test_a_found_object_whose_state_cannot_be_stored_comes_back_by_its_attributes(tmp_path, caplog, schedule):
    train(tmp_path, 3, schedule)
    assert train(tmp_path, 6, schedule)[1] == train(None, 6, schedule)[1]
    assert "not exact" not in caplog.text


def test_a_trained_module_that_cannot_be_stored_makes_a_resume_not_exact(tmp_path, caplog):
    class Odd(nn.Linear):
        def get_extra_state(self):
            return sys.stdout

    for total in (1, 2):
        with es.Job(tmp_path) as job:
            model = Odd(4, 1)
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            for step in job.steps(DATA, total=total):
                with step:
                    update(model, optimizer, step.batch)
    assert "not exact: model: " in caplog.text


@pytest.mark.parametrize("is_protected", [True, False])
def test_what_cannot_be_saved_is_refused_after_one_step_unless_it_was_only_found(
    tmp_path, caplog, is_protected
):
    steps = []

    def run():
        with es.Job(tmp_path) as job:
            model = net()
            optimizer = Momentum(model.parameters(), 0.1, lambda _: sys.stdout)
            job.protect(**{"optimizer": optimizer} if is_protected else {})
            job.ignore("steps")
            for step in job.steps(DATA, total=5):
                with step:
                    update(model, optimizer, step.batch)
                steps.append(step.number)

    if is_protected:
        with pytest.raises(UnsupportedValueError, match=r"optimizer\.state"):
            run()
        assert steps == [1]
    else:
        run()
        assert steps == [1, 2, 3, 4, 5] and "will lose optimizer" in caplog.text


@pytest.fixture
def recorded(monkeypatch):
    """The entries of each boundary's record."""
    seen, entries = [], Registry.entries
    monkeypatch.setattr(Registry, "entries", lambda *a, **k: seen.append(entries(*a, **k)) or seen[-1])
    return seen


@pytest.mark.parametrize("grows_at", [1, 4])
def test_state_that_grows_large_leaves_the_records_and_still_comes_back(tmp_path, recorded, grows_at):
    def run(folder, total, bad_steps):
        with es.Job(folder) as job:
            job.protect(sums=(sums := {}))
            job.ignore("recorded", "bad_steps")
            for step in job.steps(DATA, total=total):
                with step:
                    if step.number >= grows_at:
                        sums.setdefault(f"k{step.number % 2}", torch.zeros(1 << 19)).add_(step.number)
                    if step.number in bad_steps:
                        bad_steps.clear()
                        raise es.BadStepError("once")
        assert not bad_steps
        return {key: value.mean().item() for key, value in sums.items()}

    run(tmp_path, 5, [4])
    assert run(tmp_path, 8, []) == run(None, 8, []) != {}
    assert max(sum(map(len, entries.values())) for entries in recorded) < 100_000


def test_a_protected_history_is_not_packed_anew_and_comes_back(tmp_path, recorded):
    def run(folder, total):
        with es.Job(folder) as job:
            notes = {
                "losses": [i / 7 for i in range(20_000)],
                "by_step": dict.fromkeys(range(-99, 0)),
                "n": 0,
            }
            job.protect(notes=notes)
            job.ignore("recorded")
            for step in job.steps(DATA, total=total):
                with step:
                    notes["losses"].append(step.number / 3)
                    notes["by_step"][step.number] = {"loss": 1 / step.number}
                    notes["n"] += 1
        return notes

    run(tmp_path, 5)
    assert sum(len(data) for key, data in recorded[3].items() if data is not recorded[2].get(key)) < 30_000
    assert run(tmp_path, 8) == run(None, 8)


def test_what_is_computed_between_two_loops_is_as_it_was_in_the_first_run(tmp_path, caplog):
    def run(folder, total):
        with es.Job(folder) as job:
            model = net()
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            for step in job.steps(DATA, total=3):
                with step:
                    update(model, optimizer, step.batch)
            shift, anchors = model(DATA[0]).mean().item(), {"bias": model[0].bias.detach().clone()}
            second = torch.optim.SGD(model.parameters(), abs(shift) / 10)
            for step in job.steps(DATA, total=total):
                with step:
                    update(model, second, step.batch + shift + anchors["bias"])
        return weights(model)

    run(tmp_path, 5)
    run(tmp_path, 6)
    assert run(tmp_path, 8) == run(None, 8)


def test_sparse_momentum_resumes(tmp_path):
    def run(folder, total):
        with es.Job(folder) as job:
            torch.manual_seed(0)
            model = nn.Embedding(10, 2, sparse=True)
            optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
            for step in job.steps(list(torch.arange(8).view(4, 2)), total=total):
                with step:
                    update(model, optimizer, step.batch)
        return weights(model)

    run(tmp_path, 3)
    assert run(tmp_path, 6) == run(None, 6)


def test_groups_flags_gradients_and_buffers_that_the_loop_changes_resume(tmp_path):
    def run(folder, total):
        with es.Job(folder) as job:
            model = net()
            model.register_buffer("seen", torch.zeros(0))
            model[0].requires_grad_(False)
            optimizer = torch.optim.Adam(model[1].parameters(), 0.1)
            for step in job.steps(DATA, total=total):
                with step:
                    if step.number == 2:
                        optimizer.add_param_group(
                            {"params": model[0].requires_grad_().parameters(), "lr": 0.01}
                        )
                    model.seen = torch.cat([model.seen, step.batch[0]])
                    model(step.batch + model.seen.mean()).square().mean().backward()
                    if step.number % 2 == 0:
                        optimizer.step()
                        optimizer.zero_grad()
        return weights(model)

    run(tmp_path, 3)
    assert run(tmp_path, 6) == run(None, 6)


def test_a_state_dict_that_steps_its_optimizer_changes_nothing(tmp_path):
    class Container:
        def __init__(self, model, optimizer):
            self.pair = model, optimizer

        def state_dict(self):
            return get_optimizer_state_dict(*self.pair)

        def load_state_dict(self, state):
            set_optimizer_state_dict(*self.pair, state)

    def run(total):
        with es.Job(tmp_path) as job:
            model = net()
            container = Container(model, torch.optim.Adam(model.parameters(), 0.1))
            job.protect(model=model, optimizer=container)
            for step in job.steps(DATA, total=total):
                with step:
                    update(*container.pair, step.batch)
        return weights(model)

    for total in (3, 6):
        assert run(total) == train(None, total, kind=torch.optim.Adam)[1]


def test_ranks_whose_state_has_grown_too_large_to_watch_part_with_no_alarm():
    replicas = ReplicaSets(2)
    assert replicas.split(SimpleNamespace(fingerprints=[7 + (1 << 32), 7 + (2 << 32)])) is None
    assert replicas.lowest == [0, 1]


@pytest.mark.parametrize(
    "value",
    [
        [
            {"lr": 0.1, "betas": (0.9, 0.999), "fused": None, "name": "é'\n"},
            {1, 2},
            b"\xff",
            -0.0,
            1 << 70,
            (),
        ],
        {"best": math.inf, "empty": set(), "mean": np.float32(0.5), "call": "print(1)"},
    ],
)
def test_small_plain_state_comes_back_with_its_types(value):
    assert repr(unpack(Packer("state").pack(value))) == repr(value)


def test_no_code_runs_from_an_entry(capsys):
    with pytest.raises(es.CorruptCheckpointError):
        unpack(bytes(8) + b"print('ran')")
    assert not capsys.readouterr().out
