"""Each callback does what its name promises, and has none of the faults of its namesake."""

import os
import re
import signal
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import endospore as es
from endospore import deploy, train
from endospore.train import CheckpointConfig, LambdaCallback, ModelCheckpoint, RunContext, Trainer
from endospore.train.callbacks import model_checkpoint
from endospore.train.data_parallel import DataParallelRanks
from tests.parallel.models import decoder
from tests.train.helpers import assert_same, loader, network, trainer_of


def judged(callback, values, name="eval_loss"):
    """Show a callback one value for each epoch. Returns the rates of two groups, until it asks to stop."""
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD([{"params": model.weight}, {"params": model.bias, "lr": 2.0}], lr=1.0)
    run = RunContext(model, DataParallelRanks(0, 1, torch.device("cpu")), None, optimizer=optimizer)
    run.train_dataset = run.valid_dataset = []
    callback.on_train_begin(run)
    rates = []
    for run.cur_epoch_num, value in enumerate(values, 1):
        run.eval_results = {name: value}
        callback.on_eval_end(run)
        rates.append([group["lr"] for group in optimizer.param_groups])
        if run.get_stop_requested():
            break
    return rates


@pytest.mark.parametrize(
    ("options", "values", "stopped"),
    [
        ({}, [3, 2, 1, 1, 0], 4),  # No patience is no reason to stop while it improves.
        ({"patience": 2}, [3, 4, 2, 2, 2, 0], 5),
        ({"patience": 2, "min_delta": 0.5}, [3, 2.8, 2.6, 0], 3),
        ({"patience": 3, "baseline": 1.0}, [4, 3, 2, 0], 3),
        ({"patience": 3, "baseline": 2.5}, [4, 3, 2, 1], 0),
        ({"patience": 1}, [1.0, 0.0, 0.0], 3),
        ({"patience": 2}, [1, float("nan"), float("nan"), 0], 3),
        ({"monitor": "accuracy"}, [0.1, 0.5, 0.4], 3),
        ({"monitor": "MeanSquaredError"}, [0.5, 0.1, 0.4], 3),
        ({"monitor": "mae", "mode": "max"}, [0.5, 0.1], 2),
    ],
)
def test_early_stopping(options, values, stopped):
    callback = train.EarlyStopping(**options)
    assert len(judged(callback, values, callback.monitor)) == (stopped or len(values))
    assert callback.stopped_epoch == stopped


def test_a_plateau_cuts_every_group_when_the_wait_reaches_the_patience():
    callback = train.ReduceLROnPlateau(factor=0.5, patience=2, cooldown=2, min_lr=0.3)
    rates = judged(callback, [1, 1, 1, 1, 1, 1, 0.5, 1])
    assert rates == [[1, 2]] * 2 + [[0.5, 1]] * 3 + [[0.3, 0.5]] * 3


@pytest.mark.parametrize(("cooldown", "cuts"), [(0, 7), (1, 7), (2, 4), (3, 3)])
def test_the_last_judgement_of_a_cooldown_counts(cooldown, cuts):
    callback = train.ReduceLROnPlateau(factor=0.5, patience=1, cooldown=cooldown, min_delta=-1e-4)
    assert judged(callback, [1] * 8)[-1][0] == 0.5**cuts


@pytest.mark.parametrize(("monitor", "column"), [("loss", "net_output"), ("epoch_loss", "loss")])
def test_the_training_loss_is_that_of_the_last_step_unless_the_mean_is_named(monitor, column):
    stopper = train.EarlyStopping(monitor)
    assert trainer_of().fit(loader(), epochs=1, callbacks=stopper)[column] == [stopper.best]


def test_mindspores_arguments_and_names(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("MA_LOG_DIR", str(tmp_path))
    files, seen = ModelCheckpoint("a", tmp_path, CheckpointConfig(2, 0, 1)), []
    flops = train.FlopsUtilizationCollector(5, 1e9, True, True)
    callbacks = [files, flops, train.TimeMonitor(data_size=5), LambdaCallback(on_train_end=seen.append)]
    trainer_of().fit(loader(), epochs=1, callbacks=callbacks)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["a-1_5.ckpt", "flops.prom"]
    run = seen[0].original_args()
    assert (run.device_number, run.parallel_mode, run.dataset_sink_mode) == (1, "stand_alone", False)
    assert files in run.list_callback and run.latest_ckpt_file == str(tmp_path / "a-1_5.ckpt")
    assert "per step time" in capsys.readouterr().out


def test_the_graph_runs_with_the_final_weights_and_changes_no_training(tmp_path):
    trainers, key, x = [], bytes(16), torch.rand(3, 6)
    for graph in (None, "pt2"):
        trainers.append(trainer_of())
        config = CheckpointConfig(5, graph=graph, enc_key=key)
        trainers[-1].fit(loader(), epochs=1, callbacks=ModelCheckpoint("a", tmp_path / str(graph), config))
    assert_same(*(trainer.model for trainer in trainers))
    exported = deploy.load(tmp_path / "pt2" / "a-graph.pt2", key=key)
    torch.testing.assert_close(exported(x), trainers[0].predict(x))


def test_the_graph_of_a_decoder_has_no_cache(tmp_path):
    model, tokens = decoder("Llama"), torch.randint(16, (2, 5))
    batch, files = (
        {"input_ids": tokens, "labels": tokens},
        ModelCheckpoint("a", tmp_path, CheckpointConfig(graph="pt2")),
    )
    trainer_of(model, loss_fn=None).fit([batch], epochs=1, callbacks=files)
    exported = deploy.load(tmp_path / "a-graph.pt2", trust=True)
    torch.testing.assert_close(exported(**batch)["logits"], model(tokens).logits)
    assert model.config.use_cache


def test_an_unknown_monitor_warns():
    with pytest.warns(UserWarning, match="eval_loss"):
        judged(train.EarlyStopping("acc"), [1])
    with pytest.warns(UserWarning, match="no valid_loader"):
        trainer_of().fit(loader(8), epochs=1, callbacks=train.EarlyStopping())


def test_the_best_weights_come_back_and_a_stopped_run_stays_stopped(tmp_path):
    for _ in range(2):
        trainer, stopper = (
            trainer_of(folder=tmp_path),
            train.EarlyStopping(patience=2, restore_best_weights=True),
        )
        noise = [(x, y.roll(1)) for x, y in loader(shuffle=False)]
        losses = trainer.fit(loader(), epochs=50, valid_loader=noise, callbacks=stopper)["eval_loss"]
        assert len(losses) == stopper.stopped_epoch == stopper.best_epoch + 2
        assert trainer.evaluate(noise)["loss"] == min(losses)


def test_the_rate_follows_a_function_and_the_monitors_print(capsys):
    trainer, history = trainer_of(lr=0.5, metrics="acc"), train.History()
    halve = train.LearningRateScheduler(lambda rate, step: rate / 2 if step % 4 == 0 else rate)
    callbacks = [halve, history, train.LossMonitor(4), train.TimeMonitor(data_time=True)]
    returned = trainer.fit(loader(), epochs=2, valid_loader=loader(8), valid_frequency=2, callbacks=callbacks)
    assert trainer.optimizer.param_groups[0]["lr"] == 0.125
    assert history.history == returned and history.epoch == {"epoch": [1, 2]} and returned["acc"][0] is None
    timing = "Train epoch time: # ms, per step time: # ms, data time: # ms"
    assert re.sub(r"(?<=is |e: |ss |cc )[\d.e-]+", "#", capsys.readouterr().out).splitlines() == [
        *("epoch: 1 step: 4, loss is #", timing, "epoch: 2 step: 3, loss is #"),
        *("Eval result of epoch 2: eval_loss #, acc #", timing),
    ]


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def saved_by(folder, *extra, prefix="net", epochs=2, **config):
    trainer, callback = trainer_of(), ModelCheckpoint(prefix, folder, CheckpointConfig(**config))
    trainer.fit(loader(), epochs=epochs, callbacks=[callback, *extra])
    return trainer.model, callback.latest_ckpt_file_name


@pytest.mark.parametrize("asynchronous", [False, True])
def test_checkpoints_are_named_pruned_and_written_once_more_at_the_end(tmp_path, asynchronous):
    options = {"save_checkpoint_steps": 3, "keep_checkpoint_max": 3, "async_save": asynchronous}
    model, latest = saved_by(tmp_path, **options)
    assert names(tmp_path) == ["net-2_1.ckpt", "net-2_4.ckpt", "net-2_5.ckpt"]
    assert_same(es.load(latest), model)
    assert Path(saved_by(tmp_path, epochs=1, **options)[1]).name == "net_1-1_5.ckpt"
    assert len(names(tmp_path)) == 5


def test_runs_that_share_a_backup_folder_keep_their_own_files_and_have_equal_states(tmp_path):
    states = []
    for _ in range(2):
        callback = ModelCheckpoint("net", tmp_path / "weights", CheckpointConfig(keep_checkpoint_max=1))
        trainer_of().fit(loader(), epochs=1, callbacks=[callback, train.BackupAndRestore(tmp_path / "run")])
        states.append(callback.state_dict())
    assert names(tmp_path / "weights") == ["net-1_5.ckpt", "net_1-1_5.ckpt"]
    assert states[0] == states[1]  # A drill compares them.


def test_a_failed_save_prunes_nothing(tmp_path):
    (tmp_path / "at-3.ckpt" / "in the way").mkdir(parents=True)
    with pytest.raises(es.EndosporeError):
        saved_by(tmp_path, prefix=lambda run: f"at-{run.cur_step_num}", keep_checkpoint_max=1)
    assert names(tmp_path) == ["at-2.ckpt", "at-3.ckpt"]


def test_saving_and_keeping_by_time(tmp_path, monkeypatch):
    class Clock:
        now = 0
        time = monotonic = classmethod(lambda cls: cls.now)

    monkeypatch.setattr(model_checkpoint, "time", Clock)
    tick = LambdaCallback(on_train_step_end=lambda run: setattr(Clock, "now", 20 * run.cur_step_num))
    saved_by(tmp_path / "seconds", tick, save_checkpoint_seconds=70)
    assert names(tmp_path / "seconds") == ["net-1_5.ckpt", "net-2_4.ckpt", "net-2_5.ckpt"]
    Clock.now = 0
    saved_by(tmp_path / "minutes", tick, keep_checkpoint_per_n_minutes=1.3)
    assert names(tmp_path / "minutes") == ["net-1_1.ckpt", "net-1_5.ckpt", "net-2_4.ckpt", "net-2_5.ckpt"]


@pytest.mark.parametrize(
    "config",
    [
        {"enc_key": bytes(16), "enc_mode": "AES-CBC"},
        {"enc_key": bytes(32), "format": "safetensors"},
        {"crc_check": False},
        {"format": "pt", "integrated_save": False},
        {"integrated_save": False, "remove_redundancy": True},
    ],
)
def test_what_a_checkpoint_holds(tmp_path, config):
    other, info = nn.Linear(2, 2), ["epoch_num", "step_num", {"step_num": 100, "note": "hello"}]
    _, latest = saved_by(
        tmp_path, epochs=1, saved_network=other, append_info=info, keep_checkpoint_max=1, **config
    )
    loaded = es.load(latest, key=config.get("enc_key"))
    assert [loaded.pop(name) for name in ("epoch_num", "step_num", "note")] == [1, 105, "hello"]
    assert_same(loaded, other)
    assert names(tmp_path) == [Path(latest).name]


@pytest.mark.parametrize(
    "config",
    [
        {"save_checkpoint_steps": 0},
        {"append_info": ["loss"]},
        {"format": "pt", "enc_key": bytes(16)},
        {"format": "safetensors", "crc_check": False},
        {"keep_checkpoint_max": -1},
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(config):
    with pytest.raises(es.UsageError):
        CheckpointConfig(**config)


def test_an_error_leaves_a_breakpoint(tmp_path):
    with pytest.raises(ZeroDivisionError):
        fail = LambdaCallback(on_train_step_end=lambda run: 1 / (run.cur_step_num - 7))
        saved_by(tmp_path, fail, save_checkpoint_steps=5, exception_save=True)
    assert names(tmp_path) == ["net-1_5.ckpt", "net-2_2_breakpoint.ckpt"]


@pytest.mark.parametrize("encoding", [None, "utf-8", "utf-8-sig", "utf-16"])
def test_a_request_to_exit_saves_and_the_backup_resumes(tmp_path, encoding):
    def fit(*callbacks):
        trainer = trainer_of()
        trainer.fit(
            loader(), epochs=2, callbacks=[train.BackupAndRestore(tmp_path / "backup", 2), *callbacks]
        )
        return trainer.model

    config = tmp_path / "exit.json"
    config.write_text('{"GracefulExit": 1}\r\n' if encoding else "{GracefulExit: 1}", encoding)
    send = LambdaCallback(
        on_train_step_begin=lambda run: run.cur_step_num == 3 and os.kill(os.getpid(), signal.SIGUSR2)
    )
    with pytest.raises(SystemExit, match="75"):
        fit(train.OnRequestExit(directory=tmp_path, sig=signal.SIGUSR2, config_file=config), send)
    latest = es.Checkpoints(tmp_path / "backup").latest()
    assert latest.step == (1 if encoding else 3) and signal.getsignal(signal.SIGUSR2) is signal.SIG_DFL
    assert_same(es.load(tmp_path / "Net_train.ckpt"), es.load(latest.path)["model"])
    resumed = fit()
    assert es.Checkpoints(tmp_path / "backup").steps() == []
    assert_same(resumed, fit())


class Attention(nn.Module):
    def __init__(self, recompute):
        super().__init__()
        torch.manual_seed(0)
        self.project, self.recompute = nn.Linear(16, 48), recompute

    def attend(self, x):
        return functional.scaled_dot_product_attention(
            *self.project(x).view(4, 10, 3, 2, 8).permute(2, 0, 3, 1, 4)
        )

    def forward(self, x):
        return (
            (checkpoint(self.attend, x, use_reentrant=False) if self.recompute else self.attend(x))
            .square()
            .mean()
        )


@pytest.mark.parametrize("recompute", [False, True])
def test_flops_count_attention_and_tell_repeated_work(tmp_path, capsys, recompute):
    def fit(*callbacks):
        model = Attention(recompute)
        Trainer(model, optimizer=torch.optim.SGD(model.parameters(), 0.1)).fit(
            [torch.randn(4, 10, 16)] * 7, epochs=1, callbacks=callbacks
        )
        return model

    collector = train.FlopsUtilizationCollector(
        3, 1e9 if recompute else None, metrics_file=tmp_path / "flops.prom"
    )
    assert_same(fit(collector), fit())
    linear, attention = 2 * 40 * 16 * 48, 2 * (2 * 4 * 2 * 10 * 10 * 8)
    assert collector.model_flops == 2 * linear + 3 * attention  # The input needs no gradient.
    assert collector.hardware_flops == collector.model_flops + attention // 2 + recompute * (
        linear + attention
    )
    assert collector.hfu / collector.mfu == pytest.approx(collector.hardware_flops / collector.model_flops)
    assert re.findall(r"Step (\d)", capsys.readouterr().out) == ["3", "6"]
    assert f"endospore_mfu_ratio {collector.mfu}\n" in (tmp_path / "flops.prom").read_text()


def test_large_state_of_a_callback_is_protected(tmp_path):
    class Average(train.Callback):
        def on_train_begin(self, run):
            self.model = run.protect("average", lambda: torch.optim.swa_utils.AveragedModel(run.network))

        def on_train_step_end(self, run):
            self.model.update_parameters(run.network)

    def fit(folder, epochs):
        trainer_of(network(), folder=folder).fit(loader(), epochs=epochs, callbacks=(average := Average()))
        return average.model

    fit(tmp_path, 1)
    assert_same(fit(tmp_path, 2), fit(None, 2))
