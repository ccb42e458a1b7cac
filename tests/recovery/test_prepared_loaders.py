"""A loader that Accelerate has prepared gives a job what it gives a plain loop, from any position."""

import pytest
import torch
from accelerate import data_loader
from accelerate.state import GradientState, PartialState
from torch.utils.data import DataLoader, IterableDataset

from endospore.pytorch.state import generators
from endospore.recovery.runtime.data_position import BatchSource, Cursor
from tests.recovery.test_data_position import counted

SAMPLES, EPOCHS = 53, 2


class Numbers:
    def __init__(self):
        self.reads = 0.0

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        self.reads += 1
        return index + torch.rand(())


class Stream(IterableDataset):
    def __iter__(self):
        return (index + torch.rand(()) for index in range(SAMPLES))


@pytest.fixture(autouse=True)
def broadcasts(monkeypatch):
    """Rank 0's generator, as another rank receives it."""
    made = []

    def receive(kinds, generator):
        if kinds:
            made.append(kinds)
            generator.manual_seed(int(torch.randint(1000, ())))

    monkeypatch.setattr(data_loader, "synchronize_rng_states", receive)
    PartialState(cpu=True)
    yield made
    PartialState._reset_state()
    GradientState._reset_state()


def prepare(kind, stateful=False):
    torch.manual_seed(0)
    is_stream = kind in ("dispatched", "sharded stream")
    return data_loader.prepare_data_loader(
        DataLoader(Stream() if is_stream else Numbers(), batch_size=2, shuffle=not is_stream),
        num_processes=2,
        process_index=1,
        put_on_device=True,
        rng_types=["generator"],
        dispatch_batches=kind == "dispatched",
        use_seedable_sampler=kind == "seedable",
        use_stateful_dataloader=stateful,
    )


def seen(batch):
    return batch.tolist(), GradientState().end_of_dataloader, GradientState().remainder


def read(source, position, boundaries):
    found = []
    while True:
        boundaries.append((len(found), position, generators.capture(source.generators)))
        taken = source.take(position, EPOCHS)
        if not taken.batches:
            return found
        position = source.look_ahead(taken.after)[1]
        found += map(seen, taken.batches)


@pytest.mark.parametrize("accumulate", [1, 4])
@pytest.mark.parametrize("kind", ["shuffled", "seedable", "dispatched", "sharded stream"])
@pytest.mark.parametrize("stateful", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_every_position_gives_the_rest_of_a_plain_loop(kind, accumulate, stateful):
    if stateful:
        pytest.importorskip("torchdata")
    loader, boundaries = prepare(kind, stateful), []
    plain = [seen(batch) for _ in range(EPOCHS) for batch in loader]
    assert sum(ends for _, ends, _ in plain) == EPOCHS
    source = BatchSource(prepare(kind, stateful), Cursor(), accumulate=accumulate)
    assert read(source, source.first, boundaries) == plain
    assert not GradientState().in_dataloader
    for count, position, drawn in boundaries:
        source = BatchSource(prepare(kind, stateful), Cursor(), accumulate=accumulate)
        generators.restore(drawn, source.generators)
        assert source.seek(position) == []
        assert read(source, position, []) == plain[count:]


def test_a_seek_within_an_epoch_reads_a_few_batches_and_broadcasts_nothing(broadcasts):
    source = BatchSource(prepare("shuffled"), Cursor(), accumulate=1)
    position = source.first
    for _ in range(12):
        position = source.take(position).after
    loader = prepare("shuffled")
    assert BatchSource(loader, Cursor(), accumulate=1).seek(position) == []
    assert len(broadcasts) == 1 and loader.dataset.reads <= 4 * 2


def test_a_rank_that_still_has_an_epochs_first_batch_joins_the_broadcast_again(broadcasts):
    source = BatchSource(prepare("shuffled"), Cursor(), accumulate=1)
    source.take(source.first)
    source.seek(source.first)
    second = source.take(source.first).after
    source.take(second)
    source.seek(second)
    source.take(second)
    assert len(broadcasts) == 2


@pytest.mark.parametrize(("ranks", "batch_size"), [(3, 2), (2, 5)])
def test_another_world_size_or_batch_size_finishes_the_epoch_with_each_sample_once(ranks, batch_size):
    def take(rank, ranks, batch_size, position=None, most=100):
        torch.manual_seed(0)
        loader = DataLoader(range(42), batch_size=batch_size, shuffle=True)
        loader = data_loader.prepare_data_loader(loader, num_processes=ranks, process_index=rank)
        source, found = BatchSource(loader, Cursor(), accumulate=1), []
        position = position or source.first
        while len(found) < most and (taken := source.take(position, 1)).batches:
            found, position = [*found, *taken.batches[0].tolist()], taken.after
        return found, position

    (first, position), (second, _) = (take(rank, 2, 2, most=6) for rank in range(2))
    if ranks != 2:
        position = counted(position, 2)
    rest = [sample for rank in range(ranks) for sample in take(rank, ranks, batch_size, position)[0]]
    assert sorted(first + second + rest) == list(range(42))


@pytest.mark.parametrize("sizes", [(1, 2), (2, 1), (1, 2, 1), (3, 1, 2)], ids=str)
@pytest.mark.parametrize("order", ["shuffled", "seedable", "sequential"])
def test_an_epoch_goes_on_between_one_rank_and_several_with_each_sample_once(sizes, order, caplog):
    def take(rank, ranks, position, most):
        torch.manual_seed(0 if position is None or order == "seedable" else 7 + rank)
        loader = DataLoader(range(48), batch_size=2, shuffle=order != "sequential")
        loader = data_loader.prepare_data_loader(
            loader, num_processes=ranks, process_index=rank, use_seedable_sampler=order == "seedable"
        )
        source, found = BatchSource(loader, Cursor(), accumulate=1), []
        position = position or source.first
        while len(found) < most and (taken := source.take(position, 1)).batches:
            found, position = [*found, *taken.batches[0].tolist()], taken.after
        return found, position

    samples, position = [], None
    for left, ranks in zip(reversed(range(len(sizes))), sizes, strict=True):
        shares = [take(rank, ranks, position, 4 if left else 100) for rank in range(ranks)]
        samples += [sample for found, _ in shares for sample in found]
        position = counted(shares[0][1], ranks)
    assert sorted(samples) == list(range(48))
    assert "begins again" not in caplog.text
