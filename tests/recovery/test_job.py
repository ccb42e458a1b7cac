"""A job in this process: its loop against a plain one, resuming, bad steps, and misuse."""

import gc
import json
import math
import os
import random
import shutil
import signal
import weakref
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import endospore as es
from endospore.events import EventReader

FIXTURE = Path(__file__).parents[1] / "fixtures" / "job-1"


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(3))


class Parts:
    def __init__(self):
        torch.manual_seed(0)
        random.seed(0)
        self.model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 1))
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.01)
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 2, 0.9)
        self.seen = []
        self.loader = DataLoader(
            TensorDataset(torch.randn(20, 4), torch.arange(20)), batch_size=4, shuffle=True
        )

    def protect(self, job):
        job.protect(model=self.model, optimizer=self.optimizer, scheduler=self.scheduler, seen=self.seen)
        return job

    def train(self, batch, report=lambda **_: None, factor=1.0):
        self.optimizer.zero_grad()
        loss = self.model(batch[0]).square().mean() * (1 + random.random()) * factor
        self.seen.append(batch[1].tolist())
        report(loss=loss)
        loss.backward()
        self.optimizer.step()
        self.scheduler.step()

    def run(self, job, until=None, factor=lambda step: 1.0, **options):
        for step in self.protect(job).steps(self.loader, **options):
            with step:
                self.train(step.batch, step.report, factor(step))
            if step.committed and step.number == until:
                break
        return self

    def result(self):
        return self.seen, {name: value.tolist() for name, value in self.model.state_dict().items()}


@pytest.fixture(scope="module")
def plain():
    """Twelve steps of a loop that knows nothing of endospore."""
    parts = Parts()
    while len(parts.seen) < 12:
        for batch in parts.loader:
            if len(parts.seen) < 12:
                parts.train(batch)
    return parts.result()


def events(folder, name):
    return [event for event in EventReader(folder).read() if event["event"] == name]


def once(*numbers):
    left = list(numbers)
    return lambda step: step.number in left and not left.remove(step.number)


def test_a_job_trains_as_a_plain_loop_does_and_logs_json_lines(tmp_path, plain):
    with es.Job(tmp_path, save_every=4, keep=2) as job:
        assert Parts().run(job, total=12).result() == plain
    log = [json.loads(line) for line in (tmp_path / "events.jsonl").read_text().splitlines()]
    assert (log[0]["event"], log[0]["format"], log[-1]["event"]) == ("start", 1, "end")
    assert [event["step"] for event in log if event["event"] == "step" and event["metrics"]["loss"]] == [
        *range(1, 13)
    ]
    assert es.Checkpoints(tmp_path).steps() == [12, 8]
    assert es.load(tmp_path / "step-12")["seen"] == plain[0]
    assert not dist.is_initialized()


@pytest.mark.parametrize("until", [1, 5, 7, 12])
def test_a_job_resumes_exactly_after_a_break(tmp_path, plain, until):
    with es.Job(tmp_path) as job:
        Parts().run(job, until, total=12)
    with es.Job(tmp_path) as job:
        assert Parts().run(job, total=12).result() == plain
    assert [event["step"] for event in events(tmp_path, "step")] == [*range(1, 13)]


def test_a_job_resumes_exactly_after_a_bug_in_mid_step(tmp_path, plain):
    with pytest.raises(ZeroDivisionError), es.Job(tmp_path) as job:
        Parts().run(job, total=12, factor=lambda step: 1 / (step.number != 7))
    assert es.Checkpoints(tmp_path).steps() == [6]
    with es.Job(tmp_path) as job:
        assert Parts().run(job, total=12).result() == plain


def test_a_stop_signal_saves_exits_75_and_reaches_the_scripts_handler(tmp_path, plain):
    heard = []
    previous = signal.signal(signal.SIGUSR1, lambda *_: heard.append(1))

    def factor(step):
        if step.number == 3:
            os.kill(os.getpid(), signal.SIGUSR1)
        return 1.0

    with pytest.raises(SystemExit) as ending, es.Job(tmp_path) as job:
        Parts().run(job, total=12, factor=factor)
    signal.signal(signal.SIGUSR1, previous)
    assert (ending.value.code, heard, es.Checkpoints(tmp_path).steps()) == (75, [1], [3])
    with es.Job(tmp_path) as job:
        assert Parts().run(job, total=12).result() == plain


def test_the_run_folder_of_format_1_resumes(tmp_path):
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    saved = es.load(tmp_path / "step-7")
    with es.Job(tmp_path) as job:
        parts = Parts().run(job, total=10)
    assert parts.seen[:7] == saved["seen"]
    assert sorted(sample for batch in parts.seen[5:] for sample in batch) == [*range(20)]
    assert parts.scheduler.last_epoch == 10
    assert [event["step"] for event in events(tmp_path, "step")] == [*range(1, 11)]


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_passing_nan_costs_nothing(plain, bad):
    strikes = once(1, 5, 6)
    with es.Job(None) as job:
        assert Parts().run(job, total=12, factor=lambda step: bad if strikes(step) else 1.0).result() == plain


def test_an_update_in_a_cuda_graph_is_refused_before_the_loop_and_in_it(monkeypatch):
    parts = Parts()

    def capture():
        with monkeypatch.context() as patch, pytest.raises(es.UsageError, match=r"Adam.step.*CUDA graph"):
            patch.setattr(torch.cuda, "is_initialized", lambda: True)
            patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
            parts.optimizer.step()

    with es.Job(None) as job:
        capture()
        for step in job.steps(parts.loader, total=1):
            with step:
                capture()


def test_a_flag_that_a_bad_step_sets_lets_it_pass_although_variables_are_rolled_back(tmp_path):
    failed, pending, seen = False, [4, 5], []
    with es.Job(tmp_path) as job:
        for step in job.steps(range(6)):
            with step:
                if step.number == 2 and not failed:
                    failed = True
                    raise es.BadStepError
                if step.number in pending:
                    pending.remove(step.number)
                    raise es.BadStepError
                seen.append(step.batch)
    assert (seen, [event["step"] for event in events(tmp_path, "fault")]) == ([*range(6)], [2, 4, 5])


def test_a_spike_is_a_bad_step_when_asked(tmp_path, plain):
    strikes = once(10)
    with es.Job(tmp_path, recovery=es.RecoveryConfig(spike_factor=50)) as job:
        assert Parts().run(job, total=12, factor=lambda step: 1e6 if strikes(step) else 1.0).result() == plain
    assert "spiked" in events(tmp_path, "fault")[0]["detail"]


@pytest.mark.parametrize("on_bad_step", ["skip", "rollback"])
def test_a_poisoned_batch_is_skipped(on_bad_step):
    undone = []
    with es.Job(None, recovery=es.RecoveryConfig(on_bad_step=on_bad_step)) as job:
        job.on_rollback(undone.append)
        parts = Parts().run(job, epochs=2, factor=lambda step: math.nan if 13 in step.batch[1] else 1.0)
    assert len(parts.seen) == 8
    assert not any(13 in batch for batch in parts.seen)
    assert all(parameter.isfinite().all() for parameter in parts.model.parameters())
    assert bool(undone) == (on_bad_step == "rollback")


def test_endless_nans_end_in_a_last_breath(tmp_path):
    with (
        pytest.raises(es.RecoveryError, match=r"step 4 failed 17 times.*loss is nan"),
        es.Job(tmp_path) as job,
    ):
        Parts().run(job, total=12, factor=lambda step: math.nan if step.number == 4 else 1.0)
    assert es.Checkpoints(tmp_path).steps() == [3]


def test_a_loss_scalers_overflow_is_no_fault_and_a_discard_resets_it(tmp_path):
    parts, scaler, strikes = Parts(), torch.amp.GradScaler("cpu", init_scale=2.0**127), once(9)
    with es.Job(tmp_path) as job:
        job.protect(scaler=scaler)
        for step in parts.protect(job).steps(parts.loader, total=12):
            with step:
                parts.optimizer.zero_grad()
                scaler.scale(loss := 10 * parts.model(step.batch[0]).square().mean()).backward()
                scaler.unscale_(parts.optimizer)
                step.report(loss=loss, grad_norm=nn.utils.clip_grad_norm_(parts.model.parameters(), 1))
                if strikes(step):
                    raise es.BadStepError
                scaler.step(parts.optimizer)
                scaler.update()
    assert scaler.get_scale() < 2.0**127
    assert [event["step"] for event in events(tmp_path, "fault")] == [9]


@pytest.mark.parametrize("find_unused", [False, True])
def test_ddp_keeps_overlapping_buckets_and_survives_a_step_cut_short(find_unused):
    orders, strikes = [], once(2)

    def hook(_, bucket):
        orders[-1].append(tuple(bucket.parameters()[0].shape))
        return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda done: done.value()[0])

    with es.Job(None) as job:
        net = nn.Sequential(nn.Linear(600, 500, bias=False), nn.Linear(500, 700, bias=False))
        model = DistributedDataParallel(net, find_unused_parameters=find_unused)
        model.register_comm_hook(None, hook)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        job.protect(model=net, optimizer=optimizer)
        for step in job.steps([torch.ones(1, 600)], total=4):
            with step:
                loss = model(step.batch).mean()
                if strikes(step):
                    raise es.BadStepError
                orders.append([])
                loss.backward()
                optimizer.step()
    assert orders == [[(700, 500), (500, 600)]] * 4


def test_a_retried_step_gets_its_batch_as_the_loader_gave_it():
    seen, strikes = [], once(2, 3)
    with es.Job(None) as job:
        for step in job.steps(DataLoader([{"x": 1.0}, {"x": 2.0}, {"x": 3.0}])):
            with step:
                x = step.batch.pop("x")
                x = x.mul_(10) if step.number == 3 else x
                if strikes(step):
                    raise es.BadStepError
                seen.append(x.item())
    assert seen == [1, 2, 30]


def test_accumulation_ends_an_epoch_with_the_batches_left():
    with es.Job(None) as job:
        found = []
        for step in job.steps(range(5), epochs=2, accumulate=2):
            with step:
                found.append((step.number, step.epoch, step.batches))
            with pytest.raises(es.UsageError, match=r"step\.batches"):
                _ = step.batch
    assert found[:4] == [(1, 0, [0, 1]), (2, 0, [2, 3]), (3, 0, [4]), (4, 1, [0, 1])]
    assert len(found) == 6


def run_epochs(folder, loop, until=None, after=lambda epoch: None):
    parts, epochs = Parts(), []
    with es.Job(folder) as job:
        parts.protect(job).ignore("epochs")
        for epoch in job.epochs(3) if loop == "epochs" else range(3):
            for step in job.steps(parts.loader):
                with step:
                    parts.train(step.batch)
                    epochs.append(step.epoch)
                    if step.number + 1 == until:
                        job.request_stop()
            assert job.call(lambda: 5) == 5
            after(epoch)
    return parts.result(), epochs


@pytest.mark.parametrize(
    ("first", "then", "tails"),
    [("epochs", "epochs", [1, 2]), ("range", "range", [0, 1, 2]), ("range", "epochs", [1, 2])],
)
def test_a_loop_for_each_epoch_resumes_in_the_right_one(tmp_path, caplog, first, then, tails):
    with pytest.raises(SystemExit):
        run_epochs(tmp_path, first, until=7)
    assert ("job.epochs(n)" in caplog.text) == (first == "range")
    result, epochs = run_epochs(tmp_path, then, after=lambda epoch: (tmp_path / f"after-{epoch}").touch())
    assert sorted(path.name for path in tmp_path.glob("after-*")) == [f"after-{n}" for n in tails]
    assert epochs == [1] * 3 + [2] * 5
    assert result == run_epochs(None, "epochs")[0]


def test_a_plain_loop_of_epochs_stops_before_it_overwrites_a_finished_ones_file(tmp_path):
    def write(epoch):
        (tmp_path / f"{epoch}.txt").write_text(str(random.random()))

    with pytest.raises(SystemExit):
        run_epochs(tmp_path, "range", until=7, after=write)
    os.utime(tmp_path / "0.txt", (1, 1))
    with pytest.raises(es.RecoveryError, match=r"overwrite .*0\.txt.*job\.epochs"):
        run_epochs(tmp_path, "range", after=write)
    assert (
        run_epochs(tmp_path, "epochs", after=write)[0]
        == run_epochs(None, "epochs", after=lambda _: random.random())[0]
    )
    assert (tmp_path / "0.txt").stat().st_mtime == 1


@pytest.mark.parametrize(("limits", "last"), [((1, 2, 3), 2), ((1, 1, 1), 2), ((2, 1), 2)])
def test_epochs_count_on_over_a_jobs_loops(limits, last):
    with es.Job(None) as job:
        for limit in limits:
            for step in job.steps(range(2), epochs=limit):
                with step:
                    pass
    assert (step.epoch, step.number) == (last, 2 * last + 2)


def test_a_script_that_lacks_the_loop_of_its_checkpoint_says_so(tmp_path):
    def run(*totals):
        with es.Job(tmp_path) as job:
            for total in totals:
                for step in job.steps(range(4), total=total):
                    with step:
                        pass

    run(4, 8)
    with pytest.raises(es.UsageError, match="script's loop 2"):
        run(20)


@pytest.mark.parametrize("loader", [[0, 1, 2], DataLoader([0, 1, 2]), DataLoader(Stream())])
def test_a_step_knows_whether_it_ends_its_epoch(loader):
    found, strikes = [], once(2, 3)
    with es.Job(None) as job:
        job.ignore("strikes")
        for step in job.steps(loader, epochs=2):
            with step:
                found.append((int(step.batch), step.ends_epoch))
                if strikes(step):
                    raise es.BadStepError
    assert found == [(0, False), (1, False), (2, True)] * 2


def test_a_job_resumes_with_state_added_but_not_with_state_renamed(tmp_path, caplog):
    with es.Job(tmp_path) as job:
        Parts().run(job, total=1)
    with es.Job(tmp_path) as job:
        job.protect(extra={})
        assert len(Parts().run(job, total=2).seen) == 2
    assert "extra is new" in caplog.text
    with pytest.raises(es.MismatchError, match="net"), es.Job(tmp_path) as job:
        job.protect(net=Parts().model)
        next(job.steps(range(3)))
    assert es.Checkpoints(tmp_path).steps() == [2, 1]


def test_a_script_with_its_own_group_is_shown_the_fix():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        with pytest.raises(es.UsageError, match=r"replace\n.*init_process_group"):
            es.Job(None)
    finally:
        dist.destroy_process_group()


def skip_the_with(job):
    for _ in job.steps(range(3)):
        pass


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda job: es.Job(None), "open already"),
        (lambda job: job.protect(step=3), "protect a dict"),
        (lambda job: job.protect(notes={"file": print}), "notes.file"),
        (lambda job: job.steps(range(3), accumulate=0), "accumulate"),
        (lambda job: job.steps(3), "iterable"),
        (lambda job: next(job.steps([], total=5)), "no batch"),
        (lambda job: job.call(3), "takes a function"),
        (lambda job: DistributedDataParallel(nn.Linear(1, 1), static_graph=True), "static_graph"),
        (lambda job: es.RecoveryConfig(on_bad_step="ignore"), "on_bad_step"),
        (lambda job: es.Job(None, save_every=5), "needs a folder"),
        (skip_the_with, "with step"),
        (lambda job: [list(job.epochs(1)) for _ in job.epochs(1)], "outermost"),
    ],
)
def test_misuse_names_its_cause(misuse, message):
    with pytest.raises(es.UsageError, match=message), es.Job(None) as job:
        misuse(job)


def test_weights_that_change_during_every_save_end_the_run_with_the_cause(tmp_path):
    class Restless(nn.Linear):
        def state_dict(self, *args, **kwargs):
            self.weight.data.add_(1)  # As another thread would, while the copy is made.
            return super().state_dict(*args, **kwargs)

    model = Restless(2, 2)
    with pytest.raises(es.CheckpointError, match="while they were being saved"), es.Job(tmp_path) as job:
        job.protect(model=model)
        for step in job.steps(range(2)):
            with step:
                pass


def test_a_closed_job_keeps_no_snapshot_and_a_dropped_one_no_model():
    def mapped():
        return {
            line for line in Path("/proc/self/maps").read_text().splitlines() if "memfd:endospore" in line
        }

    def train():
        model = torch.nn.Linear(4, 4)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with es.Job(None) as job:
            for step in job.steps(range(2)):
                with step:
                    optimizer.step()
            assert mapped() - before
        assert not mapped() - before
        return weakref.ref(model)

    before = mapped()
    model = train()
    gc.collect()
    assert model() is None
