"""THOR against the explicit Kronecker product, and against tuned momentum SGD."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

from benchmarks.thor import digits, steps_to_target
from endospore.train import FixedLossScaleManager, Thor
from tests.train.helpers import assert_same, loader, network

DAMPING = 0.04


def as_matrix(layer, part):
    weight = part(layer.weight).T if isinstance(layer, nn.Embedding) else part(layer.weight).flatten(1)
    bias = getattr(layer, "bias", None)
    return weight if bias is None else torch.cat([weight, part(bias)[:, None]], 1)


def input_rows(layer, x):
    """Each output position's inputs, found from the layer's own Jacobian."""
    outputs = layer(x).movedim(1, -1) if isinstance(layer, nn.Conv2d) else layer(x)
    rows = []
    for output in outputs[..., 0].flatten():
        layer.zero_grad()
        output.backward(retain_graph=True)
        rows.append(as_matrix(layer, lambda p: p.grad)[0].clone())
    return torch.stack(rows)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(("parts", "scale"), [(1, 1), (2, 1024)])
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Linear(3, 2), (6, 3)),
        (lambda: nn.Linear(3, 2, bias=False), (4, 5, 3)),
        (lambda: nn.Conv2d(2, 3, 2, stride=2, padding=1), (4, 2, 4, 3)),
        (
            lambda: nn.Conv2d(1, 2, (2, 3), padding="same", dilation=(1, 2), padding_mode="reflect"),
            (2, 1, 4, 4),
        ),
        (lambda: nn.Embedding(5, 3), (4, 2)),
    ],
)
def test_an_update_solves_the_kronecker_system(make, shape, parts, scale):
    torch.manual_seed(0)
    layer = make().double()
    x = torch.randint(4, shape) if isinstance(layer, nn.Embedding) else torch.randn(shape).double()
    inputs = input_rows(copy.deepcopy(layer), x)
    output = (twin := copy.deepcopy(layer))(x)
    output.retain_grad()
    output.relu().square().mean().backward()
    is_conv = isinstance(layer, nn.Conv2d)
    terms = len(x) if is_conv else len(inputs)
    own = terms * (output.grad.movedim(1, -1) if is_conv else output.grad).flatten(0, -2)
    a, g = inputs.T @ inputs / len(inputs), own.T @ own / terms
    curvature = torch.kron(*(factor + DAMPING**0.5 * torch.eye(len(factor)) for factor in (g, a)))
    expected = torch.linalg.solve(curvature, as_matrix(twin, lambda p: p.grad).flatten())

    optimizer, manager = Thor(layer, 1.0, DAMPING, max_kl=None), FixedLossScaleManager(scale)
    for part in x.chunk(parts):
        manager.scale(layer(part).relu_().square().mean() / parts).backward()
    manager.step(optimizer)
    moved = as_matrix(twin, torch.detach) - as_matrix(layer, torch.detach)
    torch.testing.assert_close(moved.flatten(), expected)


def test_factors_are_refreshed_on_time_and_resume_from_a_state_dict():
    def run(model, optimizer, batches):
        refreshed = []
        for x, y in batches:
            before = optimizer.state[model[0].weight].get("input_inverse")
            optimizer.zero_grad()
            functional.cross_entropy(model(x), y).backward()
            optimizer.step()
            refreshed.append(optimizer.state[model[0].weight]["input_inverse"] is not before)
        return refreshed

    batches, model = list(loader()), network().eval()
    optimizer = Thor(model, 0.01, frequency=3, max_factor=8)
    assert run(model, optimizer, batches) == [True, False, False, True, False]
    assert optimizer.state[model[4].weight]["input_inverse"].shape == (13,)
    resumed = Thor(twin := copy.deepcopy(model), 0.01, frequency=3, max_factor=8)
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert run(twin, resumed, batches) == run(model, optimizer, batches)
    assert_same(twin, model)
    del optimizer
    assert not model[0]._forward_hooks


def test_it_reaches_a_loss_in_fewer_steps_than_momentum_sgd_at_any_rate():
    data = digits()
    ours = steps_to_target(lambda model: Thor(model, 0.03, 0.003, 0.5, frequency=10), data, seed=0, most=200)
    assert ours
    for rate in (0.01, 0.03, 0.1, 0.2, 0.5):
        assert not steps_to_target(
            lambda m, r=rate: torch.optim.SGD(m.parameters(), r, 0.9), data, seed=0, most=ours * 3 // 2
        )


@pytest.mark.parametrize("unscales_first", [False, True])
def test_torchs_grad_scaler_leaves_the_update_as_it_is(unscales_first):
    weights = []
    for enabled in (False, True):
        torch.manual_seed(0)
        model, scaler = nn.Linear(4, 3), torch.amp.GradScaler("cpu", enabled=enabled)
        optimizer = Thor(model, lr=0.1)
        scaler.scale(model(torch.randn(8, 4)).square().mean()).backward()
        if unscales_first:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        weights.append(model.weight.detach())
    torch.testing.assert_close(*weights)
