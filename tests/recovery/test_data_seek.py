"""A place in the data is checked, found again by any means, or reported as lost."""

import itertools
import multiprocessing
import os
import random
import signal

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from endospore import Job, RecoveryConfig, UsageError
from endospore.pytorch.data import draws, loaders, workers
from endospore.pytorch.data.batches import fingerprint
from endospore.pytorch.data.carried import LoaderStates
from endospore.pytorch.state import generators
from endospore.recovery.runtime import data_reader
from endospore.recovery.runtime.data_position import BatchSource, Cursor, Surroundings
from tests.recovery.loaders import HARD, PERSISTENT, Forgetful, Noisy, Wrapper
from tests.recovery.test_data_position import Augmented, seed

EPOCHS = 3


def train_on(batch):
    """With the draws of a model."""
    values = batch["id"] if isinstance(batch, dict) else batch
    return torch.as_tensor(values).tolist(), torch.randn(701)[0].item(), random.random(), np.random.randn()


def plain_loop(loader, held_out, most):
    found = []
    for epoch in range(EPOCHS):
        loaders.set_epoch(loader, epoch)
        found += [train_on(batch) for batch in itertools.islice(loader, most)]
        found += [batch.tolist() for batch in held_out]
    return found


def job_loop(loader, held_out, most, records, resume=None):
    """A source for each epoch, as under `job.epochs`. A record with no cursor is of an epoch's head."""
    found, states = [], LoaderStates()

    def boundary(epoch, source, position):
        own = source.generators if source else ()
        records.append((len(found), epoch, position, states.capture(), generators.capture(own)))

    def restore(source):
        states.restore(resume[3])
        generators.restore(resume[4], source.generators if source else ())
        assert not source or source.seek(resume[2]) == []

    with workers.watching(states.track):
        for epoch in range(resume[1] if resume else 0, EPOCHS):
            if resume and resume[2] is None:
                resume = restore(None)
            boundary(epoch, None, None)
            source = BatchSource(loader, Cursor(epoch, epoch), accumulate=1, track=states.track)
            with states.in_use(source.parts):
                position = source.first
                if resume:
                    position, resume = resume[2], restore(source)
                while True:
                    boundary(epoch, source, position)
                    if Cursor.decode(position).taken == most:
                        break
                    taken = source.take(position, epoch + 1)
                    position = taken.after
                    if not taken.batches:
                        boundary(epoch, source, position)
                        break
                    found.append(train_on(taken.batches[0]))
                source.release()
            found += [batch.tolist() for batch in held_out]
    return found


def check_resumes(make, make_held_out=list, most=None):
    seed(0)
    expected = plain_loop(make(), make_held_out(), most)
    seed(0)
    records = []
    assert job_loop(make(), make_held_out(), most, records) == expected
    middle = [record for record in records if record[1] == 1]
    for record in (records[4], middle[0], middle[1], middle[-4], middle[-2], middle[-1]):
        seed(99)
        assert job_loop(make(), make_held_out(), most, [], record) == expected[record[0] :], record[:2]


@pytest.mark.parametrize("kind", HARD)
def test_epoch_loops_equal_the_plain_loop_and_resume_from_any_boundary(kind):
    check_resumes(HARD[kind])


def test_persistent_workers_resume_after_epochs_that_were_cut_short():
    check_resumes(lambda: DataLoader(Noisy(), 1, shuffle=True, **PERSISTENT), most=3)


def test_a_validation_loaders_workers_carry_on_and_draw_no_second_seed():
    check_resumes(lambda: DataLoader(range(8), 2, shuffle=True), lambda: DataLoader(Noisy(), 5, **PERSISTENT))


def test_validation_loaders_that_are_alike_each_get_their_own_state_back():
    class Both:
        def __init__(self):
            self.second, self.first = (DataLoader(Noisy(), 5, **PERSISTENT) for _ in range(2))

        def __iter__(self):
            return itertools.chain(self.first, self.second)

    check_resumes(lambda: DataLoader(range(8), 2, shuffle=True), Both)


def test_a_job_that_stops_and_resumes_reads_what_the_plain_loop_does(tmp_path):
    def make():
        return HARD["wrapped workers"](), DataLoader(Noisy(), 5, **PERSISTENT)

    def train(stop_at):
        (loader, held_out), seen = make(), []
        with Job(tmp_path) as job:
            job.protect(seen=seen)
            job.ignore("stop_at")
            for _ in job.epochs(EPOCHS):
                for step in job.steps(loader):
                    with step:
                        seen.append(train_on(step.batch))
                        if step.number == stop_at:
                            job.request_stop()
                seen += [batch.tolist() for batch in held_out]
        return seen

    seed(0)
    expected = plain_loop(*make(), None)
    seed(0)
    for stop_at in (5, 8):
        with pytest.raises(SystemExit):
            train(stop_at)
    assert train(None) == expected


def source_of(loader, accumulate=1, **surroundings):
    source = BatchSource(loader, Cursor(), accumulate=accumulate)
    source.surroundings = Surroundings(**{"seek": "exact"} | surroundings)
    return source


def read(source, position=None, steps=100):
    """The samples of some steps of the first epoch, and the position after them."""
    samples, position = [], position or source.first
    for _ in range(steps):
        taken = source.take(position, 1)
        samples, position = samples + [v for batch in taken.batches for v in batch.tolist()], taken.after
    return samples, position


def test_a_wrapped_loader_is_not_read_again_and_a_plain_ones_cursor_does_not_grow():
    def make():
        dataset = Augmented()
        return DataLoader(dataset, 1, sampler=list(range(10)) * 20), dataset

    _, position = read(source_of(Wrapper(make()[0])), steps=150)
    loader, dataset = make()
    assert source_of(Wrapper(loader)).seek(position) == [] and len(dataset.loaded) == 4
    source = source_of(make()[0])
    _, early = read(source, steps=5)
    assert len(read(source, early, steps=150)[1]) < len(early) + 16 + 150 * 4  # But for its `seen`.


def test_data_that_cannot_be_repeated_is_reported_and_a_long_seek_shows_progress(monkeypatch, caplog):
    monkeypatch.setattr(data_reader, "PROGRESS_S", -1)
    loader = DataLoader(range(10), 2, collate_fn=lambda rows: torch.tensor(list(os.urandom(8))))
    (cause,) = source_of(loader).seek(read(source_of(loader), steps=4)[1])
    assert "not repeatable: reading the epoch again gave another batch 4 of epoch 0" in cause
    assert "reading epoch 0 again: batch 2 of 4" in caplog.text


def test_a_fast_seek_trusts_the_loaders_state_and_says_if_that_is_wrong():
    (cause,) = source_of(loader := Forgetful(), seek="fast").seek(read(source_of(Forgetful()), steps=3)[1])
    assert "seek='fast'" in cause and loader.read == 5
    with pytest.raises(UsageError, match="seek must be"):
        RecoveryConfig(seek="quick")


def test_a_rank_that_has_its_batch_reads_again_if_the_loader_uses_collectives():
    class Agreeing(list):
        issued = 0

        def __iter__(self):
            Agreeing.issued += 1
            return super().__iter__()

    source = source_of(Agreeing(torch.arange(5)[:, None]), collectives=lambda: Agreeing.issued)
    _, position = read(source, steps=2)
    source.take(position)
    assert source.seek(position) == [] and Agreeing.issued == 2
    assert read(source, position)[0] == [2, 3, 4]


class Stream(IterableDataset):
    def __iter__(self):
        return iter(torch.randperm(48).tolist())


@pytest.mark.parametrize(
    "make",
    [
        lambda size: DataLoader(range(48), size, shuffle=True),
        lambda size: DataLoader(range(48), size, shuffle=True, num_workers=1),
        lambda size: DataLoader(range(48), size, sampler=DistributedSampler(range(48), 1, 0)),
        lambda size: DataLoader(Stream(), size),
    ],
)
def test_other_batch_sizes_finish_the_epoch_with_each_sample_once(make):
    samples, position = [], None
    for size, accumulate, steps in ((4, 1, 3), (5, 2, 1), (5, 1, 1), (3, 3, 100)):
        source = source_of(make(size), accumulate)
        assert position is None or source.seek(position) == []
        more, position = read(source, position, steps)
        samples += more
    assert sorted(samples) == [*range(48)]


def test_another_dataset_stops_a_resume_in_mid_epoch_and_the_way_on_works():
    _, position = read(source_of(DataLoader(range(10), 2)), steps=2)
    with pytest.raises(UsageError, match=r"has 12 samples, and had 10.*seek='restart'"):
        source_of(DataLoader(range(12), 2)).seek(position)
    assert read(source_of(DataLoader(range(12), 2), seek="restart"), position)[0] == [*range(12)]
    _, position = read(source_of(DataLoader(range(10), 2)), steps=5)
    taken = source_of(DataLoader(range(12), 2)).take(position)
    assert (taken.epoch, taken.batches[0].tolist()) == (1, [0, 1])


def test_workers_outlast_stop_signals_and_a_killed_one_is_started_again():
    list(DataLoader(range(1), num_workers=1))  # A pass before the job leaves torch's signal handler behind.
    others = set(multiprocessing.active_children())
    with workers.watching(lambda loader: None):
        source = source_of(DataLoader(range(40), 2, **PERSISTENT))
        samples, position = read(source, steps=2)
        (worker,) = set(multiprocessing.active_children()) - others
        os.kill(worker.pid, signal.SIGUSR1)
        more, position = read(source, position, steps=5)
        worker.kill()
        os.waitid(os.P_PID, worker.pid, os.WEXITED | os.WNOWAIT)
        with pytest.raises(RuntimeError) as raised:
            read(source, position)
        assert workers.is_death(raised.value) and source.seek(position) == []
        assert samples + more + read(source, position)[0] == [*range(40)]


@pytest.mark.parametrize("count", [0, 1, 623, 624, 100_000])
def test_a_marked_generator_state_is_found_again(count):
    earlier = generators.capture()[1:]
    torch.randn(count), np.random.randn(count), [random.gauss(0, 1) for _ in range(count)]
    later = generators.capture()[1:]
    assert [draws.find(draws.mark(b), a) for a, b in zip(earlier, later, strict=True)] == later


def test_a_normal_number_that_numpy_has_in_hand_is_part_of_its_state():
    np.random.seed(0), np.random.randn()
    states, second = generators.capture(), np.random.randn()
    assert generators.capture() != states
    generators.restore(states)
    assert generators.capture() == states and np.random.randn() == second


def test_fingerprints_see_the_values_of_any_batch():
    def batches(n):
        wide = torch.arange(90_000.0).view(300, 300).T + n
        return [wide, wide.bfloat16() * n, {"a": [np.full(3, n)]}, [f"text {n}"], n, torch.tensor(n) > 1]

    assert list(map(fingerprint, batches(1))) == list(map(fingerprint, batches(1)))
    assert all(fingerprint(a) != fingerprint(b) for a, b in zip(batches(1), batches(2), strict=True))


def test_pythons_generator_is_captured_as_it_is_after_any_change():
    dice, subject = random.Random(0), random.Random(1)
    changes = [
        subject.random,
        lambda: subject.gauss(0, 1),  # Every second one leaves the words alone.
        lambda: subject.seed(dice.randrange(3)),
        lambda: subject.getrandbits(32 * 624),  # The same place, among other words.
        lambda: generators.get_state(dice),
    ]
    for _ in range(300):
        dice.choice(changes)()
        generators.set_state(copy := random.Random(), generators.get_state(subject))
        assert copy.getstate() == subject.getstate()
