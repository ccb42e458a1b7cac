"""A fresh feed that is sent to any position must go on exactly as the loader itself would have."""

import contextlib
import itertools
import random

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from torch.utils.data import BatchSampler, DataLoader, Dataset, DistributedSampler, IterableDataset

from endospore.pytorch.data.carried import LoaderStates
from endospore.pytorch.data.dealing import Seen, Share, deal, seen_by_all
from endospore.pytorch.state import generators
from endospore.recovery.runtime.cursor import for_another_world_size
from endospore.recovery.runtime.data_position import BatchSource, Cursor


class Augmented(Dataset):
    def __init__(self):
        self.transforms = [{"rng": np.random.default_rng(1)}]
        self.loaded = []

    def __len__(self):
        return 10

    def __getitem__(self, index):
        self.loaded.append(index)
        noise = torch.rand(1).item() + random.random() + np.random.rand() + self.transforms[0]["rng"].random()
        return index + noise / 10


class Stream(IterableDataset):
    def __iter__(self):
        return iter(torch.randperm(10).tolist())


class Stateful:
    place = 0

    def __iter__(self):
        while self.place < 5:
            self.place += 1
            yield torch.tensor([self.place])
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


LOADERS = {
    "shuffled": lambda: DataLoader(Augmented(), 2, shuffle=True),
    "own generator": lambda: DataLoader(
        Augmented(), 2, shuffle=True, generator=torch.Generator().manual_seed(3)
    ),
    "workers": lambda: DataLoader(Augmented(), 2, shuffle=True, num_workers=2),
    "persistent workers": lambda: DataLoader(
        Augmented(), 2, shuffle=True, num_workers=2, persistent_workers=True
    ),
    "iterable": lambda: DataLoader(Stream(), 2),
    "stateful": Stateful,
}


def seed(value):
    for function in (torch.manual_seed, random.seed, np.random.seed):
        function(value)


def feed_of(loader):
    return BatchSource(loader, Cursor(), accumulate=1, seeking=contextlib.nullcontext)


def counted(position, ranks):
    """As for a dataset too large to have its samples noted."""
    return for_another_world_size([replace(Cursor.decode(position), seen=None).encode()] * ranks)


def drain(feed, position, places=None):
    """The rest of the batches, with a draw after each as a step's dropout would make."""
    found = []
    while True:
        if places is not None:
            places.append((position, generators.capture(feed.generators)))
        taken = feed.take(position, 3)
        if not taken.batches:
            return found
        found.append((taken.batches[0].tolist(), torch.rand(1).item()))
        position = taken.after


@pytest.mark.parametrize("kind", LOADERS)
def test_any_position_goes_on_as_the_loader_would(kind):
    seed(0)
    loader = LOADERS[kind]()
    expected = [(batch.tolist(), torch.rand(1).item()) for _ in range(3) for batch in loader]
    seed(0)
    feed, places = feed_of(LOADERS[kind]()), []
    assert drain(feed, feed.first, places) == expected
    for index in (0, 1, 2, 5, 6, 8, 10, 15):
        seed(99)
        feed = feed_of(LOADERS[kind]())
        generators.restore(places[index][1], feed.generators)
        assert drain(feed, places[index][0]) == expected[index:], index


def test_a_seek_does_not_load_the_batches_it_passes():
    feed, places = feed_of(LOADERS["shuffled"]()), []
    drain(feed, feed.first, places)
    loader = LOADERS["shuffled"]()
    feed_of(loader).take(places[4][0])
    assert len(loader.dataset.loaded) == 6  # The one that is checked, the one before, and the next.


@pytest.mark.parametrize(("before", "after"), [(4, 2), (2, 3), (3, 1)])
def test_another_world_size_finishes_the_epoch_with_each_sample_once(before, after):
    def feed(size, rank):
        return feed_of(DataLoader(range(48), 3, sampler=DistributedSampler(range(48), size, rank)))

    samples = []
    for rank in range(before):
        first = feed(before, rank)
        position = first.first
        for _ in range(2):
            taken = first.take(position)
            samples, position = samples + taken.batches[0].tolist(), taken.after
    for rank in range(after):
        rest = drain(feed(after, rank), counted(position, before))
        samples += itertools.islice(
            (sample for batch, _ in rest for sample in batch), (48 - 6 * before) // after
        )
    assert sorted(samples) == [*range(48)]


@pytest.mark.parametrize("batching", [{"batch_size": 5}, {"batch_sampler": [range(20), range(20, 48)]}])
def test_a_lone_process_with_a_plain_loader_goes_on_from_where_ranks_were(batching):
    ranks = [
        feed_of(DataLoader(range(48), 3, sampler=DistributedSampler(range(48), 4, rank, False)))
        for rank in range(4)
    ]
    position = for_another_world_size([feed.take(feed.first).after for feed in ranks])
    rest = drain(feed_of(DataLoader(range(48), **batching)), position)
    assert [sample for batch, _ in rest for sample in batch][:37] == [*range(12, 48), 0]


def test_a_count_that_another_sampler_cannot_follow_begins_the_epoch_again(caplog):
    ranks = feed_of(DataLoader(range(48), 3, sampler=DistributedSampler(range(48), 4, 0)))
    rest = drain(feed_of(DataLoader(range(48), 48)), counted(ranks.take(ranks.first).after, 4))
    assert [batch for batch, _ in rest] == [[*range(48)]] * 3 and "epoch 0 begins again" in caplog.text


def test_seen_samples_take_no_more_room_than_a_bit_for_each():
    order, seen = torch.randperm(100_000)[:60_000], Seen()
    for batch in order.split(500):
        seen = seen.plus([batch.tolist()], 100_000)
        assert len(seen.listed) + len(seen.bits) <= 100_000 // 8 + 4096
    assert np.flatnonzero(np.unpackbits(seen.packed(100_000))).tolist() == sorted(order.tolist())
    assert seen.plus([[(1, 224)]], 100_000) is seen.plus([[100_000]], 100_000) is None


@pytest.mark.parametrize(
    ("order", "options", "expected"),
    [
        ([*range(10)], {}, [[[3, 5], [7, 9]], [[4, 6], [8, 3]]]),
        ([*range(10)], {"drop_last": True}, [[[3, 5]], [[4, 6]]]),
        ([*range(10)], {"batch_size": None}, [[[3], [6], [8]], [[4], [5, 7], [9]]]),
        ([0, 1] * 6, {}, [[[1, 1], [1, 1], [1]], [[0, 0], [0, 0], [1]]]),
    ],
    ids=["padded", "dropped", "batches kept", "repeats"],
)
def test_the_rest_is_dealt_out_in_equal_parts(order, options, expected):
    shares = [Share.of(BatchSampler(order[rank::2], 2, False), 10) for rank in range(2)]
    seen = seen_by_all([Seen().plus([[0, 1, 2]], 10)] * 2, 10)
    options = {"batch_size": 2, "drop_last": False, "by_batch": False} | options
    assert [deal(shares, rank, seen, 10, **options) for rank in range(2)] == expected


def test_a_return_to_before_a_loaders_first_pass_takes_back_what_it_drew():
    """As when a rank has fetched its first batch, and a peer has died at the head of the epoch."""
    loader = DataLoader(range(20), 4, shuffle=True, generator=torch.Generator().manual_seed(1))
    before = (states := LoaderStates()).capture()
    states.track(loader)
    first = next(iter(loader))
    states.restore(before)
    assert torch.equal(next(iter(loader)), first)
