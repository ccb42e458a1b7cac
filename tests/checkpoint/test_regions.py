"""The region algebra, and the readers and writers built on it, against NumPy slicing."""

import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import endospore as es
from endospore.storage.direct import DirectFile
from endospore.tensors.assembly import Assembly, Part
from endospore.tensors.dtypes import DTYPES
from endospore.tensors.memory import MemorySource
from endospore.tensors.region import Region, cover, regions_of_span
from endospore.tensors.tensor_source import TensorInfo, plan_reads, whole_tensor

quick = settings(max_examples=80, deadline=None, derandomize=True, database=None)
shapes = st.lists(st.integers(0, 6), max_size=4).map(tuple)


def regions(shape):
    bounds = [st.tuples(st.integers(0, n), st.integers(0, n)).map(sorted) for n in shape]
    return st.tuples(*bounds).map(lambda b: Region(tuple(x[0] for x in b), tuple(x[1] for x in b)))


def count(shape, pieces):
    """How many of the pieces hold each element."""
    counts = np.zeros(shape, int)
    for piece in pieces:
        counts[piece.index] += 1
    return counts


def positions(shape):
    return np.arange(np.prod(shape, dtype=int)).reshape(shape)


@quick
@given(shapes, st.data())
def test_intersect_and_subtract_partition_a_region(shape, data):
    a, b = data.draw(regions(shape)), data.draw(regions(shape))
    common = a.intersect(b)
    assert np.array_equal(count(shape, [common] if common else []), count(shape, [a]) * count(shape, [b]))
    assert np.array_equal(count(shape, a.subtract(b)), count(shape, [a]) * (1 - count(shape, [b])))


@quick
@given(shapes, st.data())
def test_cover_accounts_for_every_element_once(shape, data):
    wanted, held = data.draw(regions(shape)), data.draw(st.lists(regions(shape), max_size=5))
    pieces, gaps = cover(wanted, held)
    assert np.array_equal(count(shape, [piece for _, piece in pieces] + gaps), count(shape, [wanted]))
    assert not (count(shape, gaps) * count(shape, held)).any()
    assert all(piece.intersect(held[index]) == piece for index, piece in pieces)


@quick
@given(shapes, st.integers(1, 40), st.booleans(), st.data())
def test_split_keeps_order_and_respects_its_limit(shape, limit, by_span, data):
    region, numbers = data.draw(regions(shape)), positions(shape)
    parts = [numbers[piece.index].ravel() for piece in region.split(limit, shape if by_span else None)]
    assert [n for part in parts for n in part] == list(numbers[region.index].ravel())
    assert all((part[-1] - part[0] + 1 if by_span else len(part)) <= limit for part in parts)


@quick
@given(shapes, st.data())
def test_regions_of_a_span_hold_just_its_positions(shape, data):
    numbers = positions(shape)
    first, stop = sorted(data.draw(st.tuples(*[st.integers(0, numbers.size)] * 2)))
    found = [n for region in regions_of_span(shape, first, stop) for n in numbers[region.index].ravel()]
    assert found == list(range(first, stop))


@quick
@given(shapes, st.data())
def test_any_region_reads_from_any_shards_or_is_refused(shape, data):
    numbers, dtype = positions(shape), DTYPES["int64"]
    wanted, held = data.draw(regions(shape)), data.draw(st.lists(regions(shape), max_size=6))
    memory = MemorySource({"all": whole_tensor(dtype, shape)}, {"all": numbers})
    parts = [Part(memory, "all", offset=shard.start) for shard in held]
    source = Assembly({"x": TensorInfo(dtype, shape, tuple(held))}, {"x": parts})
    out = np.full(wanted.shape, -1)
    if (count(shape, [wanted]) > count(shape, held)).any():
        with pytest.raises(es.CorruptCheckpointError, match="no shard holds"):
            plan_reads(source, "x", out, wanted)
    else:
        source.read(plan_reads(source, "x", out, wanted))
        assert np.array_equal(out, numbers[wanted.index])


def test_slices_of_a_stored_tensor_match_numpy(path, key):
    array = np.arange(7 * 450 * 901, dtype=np.int32).reshape(7, 901, 450).transpose(0, 2, 1)
    es.save({"x": array}, path, key=key)
    indices = st.tuples(*(st.slices(n) | st.integers(-n, n - 1) for n in array.shape))
    with es.open(path, key=key) as checkpoint:

        @settings(quick, max_examples=40)
        @given(indices, st.integers(0, 3))
        def check(index, used):
            assert np.array_equal(checkpoint["x"][index[:used]], array[index[:used]])
            assert np.array_equal(checkpoint["x"][..., index[2]], array[..., index[2]])

        check()


@settings(quick, max_examples=40)
@given(st.lists(st.tuples(st.integers(0, 300_000), st.sampled_from([1, 999, 65_536, 70_001, 5_000_000]))))
def test_direct_writes_of_any_size_and_order_land_where_they_should(tmp_path_factory, writes):
    file = tmp_path_factory.getbasetemp() / "direct"
    expected, generator = np.zeros(5_400_000, np.uint8), np.random.default_rng(0)
    file.write_bytes(expected)
    with file.open("r+b") as opened:
        direct = DirectFile.beside(file, opened.fileno()) or DirectFile(
            os.dup(opened.fileno()), opened.fileno()
        )
        for offset, size in writes[:8]:
            data = expected[offset : offset + size] = np.frombuffer(generator.bytes(size), np.uint8)
            direct.write_at(offset, [data[: size // 3], data[size // 3 :].data])
        direct.finish()
        direct.close()
    assert np.array_equal(np.fromfile(file, np.uint8), expected)
