"""What is kept outside any `state_dict` comes back, and what a forward pass leaves behind does not."""

from functools import partial

import pytest
import torch
from torch import nn
from torchmetrics import MeanMetric

import endospore as es
from endospore.recovery.job import driver_of

DATA = list(torch.linspace(-1, 1, 256).view(8, 8, 4))


class Warming(nn.Module):
    """Has no tensor, and makes its counter in its first call."""

    def forward(self, x):
        self.calls = getattr(self, "calls", 0) + 1
        return x * min(1, self.calls / 10)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.hidden, self.seen = nn.Linear(4, 4), torch.zeros(4096, 8, 4), []
        self.register_buffer("mean", torch.zeros(4), persistent=False)
        self.length, self.table = 0, None

    def forward(self, x):
        self.seen.append(x.sum().item())
        self.mean.lerp_(x.detach().mean(0), 0.3)
        if len(self.seen) // 3 >= self.length:  # A cache, which must stay in step with its length.
            self.length += 1
            self.table = torch.arange(self.length * 20_000.0).view(self.length, -1)
        self.hidden = (self.hidden.detach() + self.linear(x - self.mean)).tanh()
        return self.hidden.mean(0) * len(self.seen) + self.table[self.length - 1, 1] / 1e5


class Attending(nn.Linear):
    def forward(self, x):
        self.scores = super().forward(x).repeat(4096, 1)
        self.shown = [self.scores.detach()]
        return self.scores[:8]


def train(folder, total, *, bad_at=None, protect=False):
    """With `bad_at`, that step is run twice."""
    torch.manual_seed(0)
    with es.Job(folder) as job:
        job.ignore("bad_at", "attempts", "total")
        model = nn.Sequential(nn.Dropout(0.0), Recurrent(), Attending(4, 4))
        model.scale, criterion, metric, attempts = 1.0, Warming(), MeanMetric(), []
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        job.protect(**{"net": model} if protect else {})
        for step in job.steps(DATA, total=total):
            attempts.append(step.number)
            with step:
                optimizer.zero_grad()
                model[0].p, model.scale = model[0].p + 0.01, model.scale * 0.9
                loss = criterion(model(step.batch).square().mean() * model.scale)
                metric.update(loss.detach())
                if attempts.count(bad_at) == 1 and step.number == bad_at:
                    raise es.BadStepError
                loss.backward()
                optimizer.step()
        assert attempts.count(bad_at) == (2 if bad_at else 0)
        names = driver_of(job)._boundaries.record.entries
        assert not any(name.endswith((".scores", ".shown")) and len(names[name]) > 100 for name in names)
    return [p.tolist() for p in model.parameters()], metric.compute().item(), model[1].seen, model[0].p


@pytest.mark.parametrize("protect", [False, True])
def test_they_come_back_after_a_discarded_step_and_in_a_resume(tmp_path, caplog, protect):
    clean = train(None, 8, protect=protect)
    assert train(None, 8, bad_at=3, protect=protect) == clean
    train(tmp_path, 4, protect=protect)
    assert train(tmp_path, 8, protect=protect) == clean
    assert "not exact" not in caplog.text


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_large_tensor_that_only_the_script_uses_is_kept_and_a_norms_weight_is_not(tmp_path):
    def run(folder, total):
        torch.manual_seed(0)
        with es.Job(folder) as job:
            job.ignore("total")
            model = nn.utils.weight_norm(nn.Linear(4, 20_000))
            model.bank, optimizer = torch.zeros(20_000), torch.optim.SGD(model.parameters(), 0.1)
            for step in job.steps(DATA, total=total):
                with step:
                    optimizer.zero_grad()
                    (model(step.batch) - model.bank).square().mean().backward()
                    optimizer.step()
                    with torch.no_grad():
                        model.bank += model(step.batch).mean(0)
            assert not any(
                name.endswith("model.weight") for name in driver_of(job)._boundaries.record.entries
            )
        return model.bank

    run(tmp_path, 2)
    assert torch.equal(run(tmp_path, 4), run(None, 4))


def test_one_that_cannot_be_put_back_is_named_by_its_path_and_can_be_ignored(tmp_path, caplog):
    class Drawing(nn.Module):
        def forward(self, x):
            self.factors = getattr(self, "factors", None) or iter(range(100))
            return x * next(self.factors)

    def run(folder, total, *ignored):
        with es.Job(folder) as job:
            job.ignore("total", *ignored)
            model = nn.Sequential(nn.Linear(4, 1), Drawing())
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            for step in job.steps(DATA, total=total):
                with step:
                    model(step.batch).mean().backward()
                    optimizer.step()

    for total in (2, 4):
        run(tmp_path / "ignored", total, "model.1.factors")
    assert "not exact" not in caplog.text
    for total in (2, 4):
        run(tmp_path / "named", total)
    assert "not exact: model.1.factors: it is an iterator" in caplog.text


class Counting(torch.optim.SGD):
    """Warms up by a counter that no `state_dict` has."""

    def __init__(self, parameters):
        super().__init__(parameters, 0.1)
        self.updates = 0

    def step(self):
        self.param_groups[0]["lr"] = 0.01 * (1 + self.updates)
        super().step()
        self.updates += 1


def count_on(place, folder, epochs, *, is_set_up=False, bad_at=None):
    """Keep a count in an attribute, which the first step makes unless it `is_set_up`."""

    class Settings:
        pass

    def helper():
        pass

    torch.manual_seed(0)
    with es.Job(folder) as job:
        job.ignore("epochs", "bad_at", "attempts")
        inner, attempts = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)), []
        model, optimizer = nn.parallel.DistributedDataParallel(inner), Counting(inner.parameters())

        def owner():
            owners = model, inner, inner[1], inner[0].bias, optimizer, Settings, helper
            return owners[PLACES.index(place)]

        if is_set_up:
            owner()._count = 0
        for epoch in job.epochs(epochs):
            for step in job.steps(DATA[:2]):
                attempts.append(step.number)
                with step:
                    optimizer.zero_grad()
                    owner()._count = getattr(owner(), "_count", 0) + 1
                    factor = owner()._count + getattr(owner(), "last_epoch", 5)
                    (model(step.batch).square().mean() * factor).backward()
                    if step.number == bad_at and attempts.count(bad_at) == 1:
                        raise es.BadStepError
                    optimizer.step()
            owner().last_epoch = epoch
        assert attempts.count(bad_at) == (2 if bad_at else 0)
    return [p.tolist() for p in model.parameters()], owner()._count, optimizer.updates


PLACES = ["wrapper", "model", "layer", "parameter", "optimizer", "class", "function"]


@pytest.mark.parametrize("is_set_up", [False, True])
@pytest.mark.parametrize("place", PLACES)
def test_an_attribute_comes_back_wherever_the_script_puts_it(tmp_path, caplog, place, is_set_up):
    run = partial(count_on, place, is_set_up=is_set_up)
    clean = run(None, 3)
    assert clean[1:] == (6, 6) and run(None, 3, bad_at=1) == clean
    run(tmp_path, 1)
    run(tmp_path, 2)
    assert run(tmp_path, 3, bad_at=6) == clean
    assert "not exact" not in caplog.text


def test_a_classs_attribute_may_be_named_as_an_optimizers_or_a_modules_is(tmp_path):
    def run(total):
        class Progress:
            state = training = 0

        with es.Job(tmp_path) as job:
            job.ignore("total")
            for step in job.steps(DATA, total=total):
                with step:
                    Progress.state, Progress.training = Progress.state + 1, Progress.training + 2
        return Progress.state, Progress.training

    assert [run(2), run(5)] == [(2, 4), (5, 10)]


def test_a_lazy_module_must_have_run_before_the_loop():
    def train(*, is_called):
        with es.Job(None) as job:
            model = nn.LazyLinear(1)
            optimizer = torch.optim.SGD(model.parameters())
            if is_called:
                model(DATA[0])
            for step in job.steps(DATA):
                with step:
                    model(step.batch).mean().backward()
                    optimizer.step()
        return step.number

    with pytest.raises(es.UsageError, match="optimizer trains a lazy module that has not run yet"):
        train(is_called=False)
    assert train(is_called=True) == len(DATA)
