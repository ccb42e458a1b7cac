"""The trainer does what a plain loop does, in one process."""

import io
import os
import shutil
import signal

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, IterableDataset, RandomSampler, WeightedRandomSampler

import endospore as es
from endospore import train
from endospore.train import Callback, LambdaCallback, Trainer
from endospore.train.context import HOOKS
from endospore.train.data_parallel import DataParallelRanks
from tests.train.helpers import FIXTURE, assert_same, loader, network, samples, trainer_of


class Stream(IterableDataset):
    def __iter__(self):
        data = samples()
        return ((data[i][0] + torch.randn(6) / 10, data[i][1]) for i in range(len(data)))


@pytest.mark.parametrize(
    ("accumulate", "clip", "prefetch", "make"),
    [
        (1, None, 0, loader),
        (2, 0.5, 0, loader),
        (3, None, 2, loader),
        (1, 1.0, 2, lambda: DataLoader(Stream(), 8)),
    ],
)
def test_the_weights_equal_a_plain_loops(accumulate, clip, prefetch, make):
    def parts():
        model = network()
        optimizer = torch.optim.AdamW(model.parameters(), 0.05)
        return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    (plain, optimizer, scheduler), means = parts(), []
    for _ in range(3):
        batches, losses = iter(make()), []
        while group := [batch for _, batch in zip(range(accumulate), batches, strict=False)]:
            optimizer.zero_grad()
            losses.append(0)
            for x, y in group:
                (loss := functional.cross_entropy(plain(x), y) / len(group)).backward()
                losses[-1] += loss.item()
            if clip:
                nn.utils.clip_grad_norm_(plain.parameters(), clip)
            optimizer.step()
            scheduler.step()
        means.append(sum(losses) / len(losses))

    model, optimizer, scheduler = parts()
    trainer = Trainer(
        model,
        loss_fn=functional.cross_entropy,
        optimizer=optimizer,
        scheduler=scheduler,
        accumulate=accumulate,
        clip_norm=clip,
    )
    history = trainer.fit(make(), epochs=3, valid_loader=loader(20), prefetch=prefetch)
    assert_same(model, plain)
    assert history["loss"] == pytest.approx(means)
    assert model.training and not torch.distributed.is_initialized()


def traced(calls, *hooks):
    def hook(name):
        return lambda run: calls.append((name.removeprefix("on_"), run.cur_epoch_num, run.cur_step_num))

    return LambdaCallback(**{name: hook(name) for name in hooks or HOOKS})


def test_the_twelve_hooks_come_in_order():
    calls = []
    trainer_of().fit(loader(16), epochs=1, valid_loader=loader(8), callbacks=traced(calls))
    assert [name for name, *_ in calls] == [
        *("train_begin", "train_epoch_begin", *["train_step_begin", "train_step_end"] * 2),
        *("eval_begin", "eval_epoch_begin", "eval_step_begin", "eval_step_end", "eval_epoch_end", "eval_end"),
        *("train_epoch_end", "train_end"),
    ]


@pytest.mark.parametrize(
    ("options", "validated", "ended"),
    [
        ({"epochs": 4, "valid_frequency": 2}, [(2, 10), (4, 20)], [5, 10, 15, 20]),
        ({"epochs": 3, "valid_frequency": [1, 3]}, [(1, 5), (3, 15)], [5, 10, 15]),
        ({"epochs": 2, "valid_every_steps": 4}, [(1, 4), (2, 8)], [5, 10]),
        ({"steps": 7}, [(1, 5), (2, 7)], [5, 7]),
        ({"epochs": 3, "steps_per_epoch": 3}, [(1, 3), (2, 6), (3, 9)], [3, 6, 9]),
        ({"epochs": 3, "initial_epoch": 2}, [(3, 15)], [15]),
        ({"epochs": 0}, [], []),
    ],
)
def test_when_epochs_end_and_validation_comes(options, validated, ended):
    evaluations, ends = [], []
    callbacks = [traced(evaluations, "on_eval_end"), traced(ends, "on_train_epoch_end")]
    history = trainer_of().fit(loader(), valid_loader=loader(8), callbacks=callbacks, **options)
    assert [call[1:] for call in evaluations] == validated
    assert [call[2] for call in ends] == ended
    assert sum(value is not None for value in history.get("eval_loss", [])) == len(validated)


class OwnLoss(nn.Module):
    def __init__(self, pack):
        super().__init__()
        self.inner, self.pack = network(), pack

    def forward(self, x, labels):
        logits = self.inner(x)
        return self.pack(functional.cross_entropy(logits, labels), logits, labels)


@pytest.mark.parametrize(
    ("pack", "keys", "options"),
    [
        (None, ("image", "label"), {}),
        (None, ("input", "digit"), {"target": "digit"}),
        (lambda loss, logits, _: (loss, logits), None, {}),
        (lambda loss, logits, _: {"loss": loss, "logits": logits}, ("x", "labels"), {}),
        (lambda loss, logits, labels: (loss, logits, labels), None, {"eval_indexes": (0, 1, 2)}),
        (lambda loss, logits, labels: (labels, logits, loss), None, {"eval_indexes": (2, 1, 0)}),
    ],
)
def test_every_shape_of_batch_and_output_trains_alike(pack, keys, options):
    batches = list(loader(36, shuffle=False))
    reference = trainer_of(metrics="accuracy")
    expected = reference.fit(batches, epochs=2, valid_loader=batches)
    shaped = [dict(zip(keys, batch, strict=True)) if keys else batch for batch in batches]
    options = {**options, "model": OwnLoss(pack), "loss_fn": None} if pack else options
    assert trainer_of(metrics={"accuracy"}, **options).fit(shaped, epochs=2, valid_loader=shaped) == expected


def test_evaluate_weighs_samples_and_predict_keeps_their_order():
    trainer, (x, y) = trainer_of(metrics=["loss", "acc"]), samples(19).tensors
    trainer.model[1].eval()
    results, predicted = trainer.evaluate(loader(19)), trainer.predict(loader(19, shuffle=False))
    assert [part.training for part in trainer.model] == [True, False, True, True, True]
    logits = trainer.model.eval()(x)
    accuracy = (logits.argmax(1) == y).float().mean().item()
    assert results == pytest.approx({"loss": functional.cross_entropy(logits, y).item(), "acc": accuracy})
    torch.testing.assert_close(predicted, logits)
    assert torch.equal(trainer.predict(x), logits) and not predicted.requires_grad


def test_a_compiled_step_follows_changing_shapes():
    graphs = []
    batches = [samples(count).tensors for count in (4, 5, 6, 7)]
    eager = trainer_of()
    eager.fit(batches, epochs=1)
    compiled = trainer_of(compile={"backend": lambda graph, _: graphs.append(graph) or graph})
    compiled.fit(batches, epochs=1)
    assert_same(compiled.model, eager.model)
    assert len(graphs) == 2  # One for the first shape, and one for any.


def test_a_model_may_update_itself():
    step = train.build_train_network(
        model := network(), torch.optim.AdamW(model.parameters(), 0.05), nn.CrossEntropyLoss()
    )
    Trainer(step).fit(loader(), epochs=2)
    (reference := trainer_of()).fit(loader(), epochs=2)
    assert_same(model, reference.model)
    with pytest.raises(es.UsageError, match="no optimizer"):
        Trainer(nn.Linear(6, 3), loss_fn=nn.CrossEntropyLoss()).fit(loader(), epochs=1)


class Counter(Callback):
    saved = ("begun", "ended", "epochs")
    begun = ended = epochs = 0

    def on_train_step_begin(self, run):
        self.begun += 1

    def on_train_step_end(self, run):
        self.ended += 1

    def on_train_epoch_end(self, run):
        self.epochs += 1


def failing(hook, step, action=ZeroDivisionError):
    left = [action]

    def fail(run):
        if run.cur_step_num == step and left:
            raise left.pop()

    return LambdaCallback(**{hook: fail})


def fitted(folder, *extra, make=loader, epochs=3):
    trainer, counter = trainer_of(folder=folder), Counter()
    stopper = train.EarlyStopping(patience=9, restore_best_weights=True)
    history = trainer.fit(
        make(), epochs=epochs, valid_loader=loader(8, seed=1), callbacks=[counter, stopper, *extra]
    )
    return trainer.model, history, counter.state_dict()


@pytest.mark.parametrize("make", [loader, lambda: DataLoader(Stream(), 8)])
@pytest.mark.parametrize(
    ("hook", "step"),
    [
        ("on_train_step_begin", 8),
        ("on_train_step_end", 8),
        ("on_eval_step_end", 10),
        ("on_train_epoch_end", 15),
    ],
)
def test_a_run_that_raises_anywhere_resumes_exactly(tmp_path, hook, step, make):
    model, *expected = fitted(None, make=make)
    with pytest.raises(ZeroDivisionError):
        fitted(tmp_path, failing(hook, step), make=make)
    resumed, *found = fitted(tmp_path, traced(calls := [], "on_train_step_end"), make=make)
    assert_same(resumed, model)
    assert found == expected and found[1] == {"begun": 15, "ended": 15, "epochs": 3}
    # After an update, only a snapshot is whole, and each epoch begins with one.
    assert all(number >= (6 if hook == "on_train_step_end" else step) for *_, number in calls)


def test_the_work_after_the_last_step_is_done_on_resuming(tmp_path):
    def fit(folder, *callbacks):
        options = {"valid_loader": loader(8), "valid_every_steps": 3, "callbacks": callbacks}
        return trainer_of(folder=folder).fit(loader(), steps=3, **options)

    with pytest.raises(ZeroDivisionError):
        fit(tmp_path, failing("on_eval_step_end", 3))
    assert fit(tmp_path) == fit(None)


def test_a_folder_of_the_first_release_resumes(tmp_path):
    """`fitted` wrote it, and raised in step 8."""
    shutil.copytree(FIXTURE / "run", tmp_path, dirs_exist_ok=True)
    _, history, counts = fitted(tmp_path, traced(calls := [], "on_train_step_end"))
    assert counts == {"begun": 15, "ended": 15, "epochs": 3} and calls[0][1:] == (2, 8)
    assert history["eval_loss"] == pytest.approx(fitted(None)[1]["eval_loss"], 0.05)


def test_a_step_that_is_run_again_is_counted_once():
    model, *expected = fitted(None)
    again, *found = fitted(None, failing("on_train_step_begin", 6, es.BadStepError))
    assert_same(again, model)
    assert found == expected


@pytest.mark.parametrize("poisoned", [1, 4])
def test_a_batch_that_is_not_finite_is_skipped_and_its_epoch_still_ends(poisoned):
    batches = list(loader(shuffle=False))
    (reference := trainer_of()).fit(batches[:poisoned] + batches[poisoned + 1 :], epochs=2)
    batches[poisoned][0].fill_(float("nan"))
    history = (trainer := trainer_of()).fit(batches, epochs=2)
    assert_same(trainer.model, reference.model)
    assert len(history["loss"]) == 2


def test_an_epoch_of_bad_batches_fails_the_run(caplog):
    batches = [(x * float("nan"), y) for x, y in loader(shuffle=False)]
    with pytest.raises(es.RecoveryError, match="loss is nan"):
        trainer_of().fit(batches, epochs=1)
    assert caplog.text.count("had a bad step at step 1 (loss is nan); response: skip") >= len(batches)


def test_a_finished_run_stays_finished_and_can_be_made_longer(tmp_path):
    model, *expected = fitted(None, epochs=4)
    fitted(tmp_path, epochs=2)
    assert es.Checkpoints(tmp_path).steps() == [10, 5]
    for _ in range(2):
        longer, *found = fitted(tmp_path, epochs=4)
        assert_same(longer, model)
        assert found == expected


@pytest.mark.parametrize("own_job", [False, True])
def test_a_script_with_two_fits_resumes_in_the_second(tmp_path, own_job):
    def script(folder, *callbacks):
        with es.Job(folder) if own_job else io.StringIO():
            trainer = trainer_of(folder=None if own_job else folder)
            trainer.fit(loader(), epochs=1)
            trainer.optimizer.param_groups[0]["lr"] = 0.001
            return trainer.model, trainer.fit(loader(seed=2), epochs=2, callbacks=callbacks)

    model, history = script(None)
    with pytest.raises(ZeroDivisionError):
        script(tmp_path, failing("on_train_step_end", 7))
    resumed, found = script(tmp_path)
    assert_same(resumed, model)
    assert found == history and len(history["loss"]) == 2


def test_sigterm_saves_and_exits_with_75(tmp_path):
    def terminate(run):
        if run.cur_step_num == 7:
            os.kill(os.getpid(), signal.SIGTERM)

    with pytest.raises(SystemExit, match="75"):
        fitted(tmp_path, LambdaCallback(on_train_step_begin=terminate))
    assert es.Checkpoints(tmp_path).steps() == [7, 5]
    assert_same(fitted(tmp_path)[0], fitted(None)[0])


def test_the_bar_is_drawn_only_on_a_terminal(monkeypatch, capsys):
    trainer_of().fit(loader(), epochs=1)
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr(
        "sys.stderr", terminal := type("Terminal", (io.StringIO,), {"isatty": lambda _: True})()
    )
    monkeypatch.setenv("COLUMNS", "120")
    trainer_of().fit(loader(), epochs=2, valid_loader=loader(8))
    assert "10/10" in terminal.getvalue() and "eval_loss" in terminal.getvalue()


class Old(Callback):
    def step_end(self, run): ...


@pytest.mark.parametrize(
    ("made", "fit", "message"),
    [
        ({}, {"epochs": None}, "how long"),
        ({}, {"epochs": 1.5}, "whole number"),
        ({}, {"loader": samples()}, "Wrap it in a DataLoader"),
        ({}, {"loader": []}, "no batch"),
        ({}, {"loader": [torch.zeros(4, 6)]}, "a batch is"),
        ({}, {"valid_frequency": 2}, "no valid_loader"),
        ({}, {"callbacks": [Old()]}, "on_train_step_end"),
        ({}, {"callbacks": [train.History]}, "an instance"),
        ({"save_every": 5}, {}, "needs a folder"),
        ({"loss_fn": nn.CrossEntropyLoss}, {}, "an instance"),
        ({"loss_fn": nn.CrossEntropyLoss(reduction="none")}, {}, r"shape \(8,\)"),
        ({"amp_level": "02"}, {}, "'O2'"),
        ({"metrics": ["acuracy"]}, {}, "accuracy"),
        ({"accumulate": 0}, {}, "at least 1"),
    ],
)
def test_what_cannot_be_honoured_is_refused(made, fit, message):
    with pytest.raises(es.UsageError, match=message):
        trainer_of(**made).fit(**{"loader": loader(), "epochs": 1, **fit})
    assert not torch.distributed.is_initialized()


@pytest.mark.parametrize("weighted", [False, True])
def test_ranks_with_one_seed_divide_a_random_samplers_draws(weighted):
    def epoch(rank, size):
        torch.manual_seed(0)
        sampler = WeightedRandomSampler([1.0] * 50, 11) if weighted else RandomSampler(range(50), True, 11)
        loader = DataLoader(range(50), batch_size=2, sampler=sampler)
        share = DataParallelRanks(rank, size, torch.device("cpu")).training_share(loader)
        return torch.cat(list(share)).tolist()

    whole = epoch(0, 1)
    assert [epoch(rank, 2) for rank in range(2)] == [whole[::2], [*whole[1::2], whole[0]]]
