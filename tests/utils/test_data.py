"""Our loader gives the batches that PyTorch's gives."""

from collections import Counter, OrderedDict, namedtuple

import numpy as np
import pytest
import torch
from mirror import assert_same
from torch.utils._pytree import tree_structure

import compiled_grad as cg
from compiled_grad.utils import data

Point = namedtuple("Point", "x y")


def table(library):
    return library.utils.data.TensorDataset(library.arange(14.0).reshape(7, 2), library.arange(7))


def records(library):
    def record(i):
        arrays = np.full(2, i, np.float32), torch.full((1,), i), np.int16(i)
        return {"point": Point(i, i / 2), "name": f"n{i}", "arrays": arrays, "odd": bool(i % 2)}

    return list(map(record, range(5)))


def rows_by_tensor(library):
    square = library.utils.data.TensorDataset(library.arange(16).reshape(4, 4))
    return library.utils.data.Subset(square, library.tensor([3, 1, -4]))


def fetched_together(library):
    class Tens(list):
        def __getitems__(self, indices):
            return [10 * index for index in indices]

    return library.utils.data.Subset(Tens(range(4)), [3, 1, 2])


def stream(library):
    class Stream(library.utils.data.IterableDataset):
        def __iter__(self):
            return iter(range(5))

        def __len__(self):
            return 5

    return Stream()


@pytest.mark.parametrize(
    "make, options",
    [
        (table, {"batch_size": 3}),
        (table, {"batch_size": 3, "drop_last": True}),
        (table, {"batch_size": None}),
        (table, {"batch_size": 2, "sampler": [4, 0, 4]}),
        (table, {"batch_sampler": [[1], [6, 2]]}),
        (table, {"batch_size": 4, "collate_fn": len}),
        (lambda library: library.utils.data.Subset(table(library), [5, 1, 2]), {"batch_size": 2}),
        (lambda library: table(library) + table(library), {"batch_size": 5}),
        (lambda library: table(torch), {"batch_size": 5}),
        (rows_by_tensor, {"batch_size": 1}),
        (rows_by_tensor, {"batch_size": 2}),
        (lambda library: rows_by_tensor(library) + rows_by_tensor(library), {"batch_size": 4}),
        (table, {"batch_size": 2, "sampler": [[4], [0], [1]]}),
        (fetched_together, {"batch_size": 2}),
        (lambda library: [OrderedDict(x=1), OrderedDict(x=2.5)], {"batch_size": 2}),
        (lambda library: [(np.str_("a"), np.ones(1))], {"batch_size": None}),
        (records, {"batch_size": 2}),
        (records, {"batch_size": 2, "num_workers": 2}),
        (stream, {"batch_size": 2}),
        (stream, {"batch_size": 2, "drop_last": True}),
    ],
)
def test_batches(make, options):
    mine, theirs = (library.utils.data.DataLoader(make(library), **options) for library in (cg, torch))
    assert len(mine) == len(theirs)
    assert tree_structure(list(mine)) == tree_structure(list(theirs))
    assert_same(list(mine), list(theirs), 0)


def test_shuffling_is_seeded_and_new_on_each_pass():
    def passes(workers):
        cg.manual_seed(1)
        loader = data.DataLoader(range(50), 50, True, num_workers=workers)
        return [batch.tolist() for _ in range(2) for batch in loader]

    first, second = passes(0)
    assert sorted(first) == sorted(second) == list(range(50))
    assert first != second and passes(2) == [first, second]


@pytest.mark.parametrize("lengths", [[3, 8], [0.3, 0.3, 0.4]])
def test_random_split(lengths):
    parts = data.random_split(range(11), lengths)
    assert list(map(len, parts)) == list(map(len, torch.utils.data.random_split(range(11), lengths)))
    assert sorted(x for part in parts for x in part) == list(range(11))


def test_random_samplers():
    cg.manual_seed(0)
    drawn = Counter(data.WeightedRandomSampler([0, 3, 0, 1], 4000))
    assert set(drawn) == {1, 3} and drawn[1] == pytest.approx(3000, abs=120)
    assert sorted(data.WeightedRandomSampler([0, 3, 0, 1], 2, replacement=False)) == [1, 3]
    assert sorted(data.SubsetRandomSampler([9, 2, 5])) == [2, 5, 9]
    assert sorted(Counter(data.RandomSampler(range(3), num_samples=7)).values()) == [2, 2, 3]
    endless = data.DataLoader(range(3), 90, sampler=data.RandomSampler(range(3), True, 10**12))
    assert set(next(iter(endless)).tolist()) == {0, 1, 2}


def test_refusals():
    with pytest.raises(ValueError, match=r"\(2,\), \(3,\)"):
        data.TensorDataset(cg.ones(2), cg.ones(3))
    with pytest.raises(ValueError, match="exclude each other"):
        data.DataLoader(range(3), shuffle=True, sampler=[0])
    with pytest.raises(ValueError, match="batch_size cannot be changed"):
        data.DataLoader(range(3)).batch_size = 2
    with pytest.raises(ValueError, match="only a worker"):
        data.DataLoader(range(3), timeout=1)
    with pytest.raises(RuntimeError, match=r"different lengths: \[1, 2\]"):
        data.default_collate([[1], [1, 2]])


def test_a_split_is_by_whole_counts_or_by_fractions():
    with pytest.raises(ValueError, match="no counts"):
        data.random_split(range(10), [2.5, 8.5])


def test_a_subset_by_tensor_takes_a_list_of_rows():
    assert rows_by_tensor(cg)[[1, 2]][0].tolist() == [[4, 5, 6, 7], [0, 1, 2, 3]]


def test_a_subclass_of_subset_is_asked_for_each_sample():
    class Negated(data.Subset):
        def __getitem__(self, index):
            return -super().__getitem__(index)

    assert [batch.tolist() for batch in data.DataLoader(Negated(range(5), [4, 2]), 2)] == [[-4, -2]]


def test_a_loaders_generator_decides_its_order():
    def order():
        return next(iter(data.DataLoader(range(50), 50, True, generator=cg.Generator().manual_seed(1))))

    assert order().tolist() == order().tolist() != list(range(50))


@pytest.mark.parametrize("name", ["drop_last", "prefetch_factor"])
def test_an_option_without_effect_warns(name):
    with pytest.warns(UserWarning, match=f"{name} has no effect") as caught:
        assert list(data.DataLoader([1, 2, 3], None, **{name: 2})) == [1, 2, 3]
    assert caught[0].filename == __file__


@pytest.mark.parametrize("options", [{"shuffle": True}, {"num_workers": 1}])
def test_a_generator_of_pytorchs_is_refused(options):
    with pytest.raises(TypeError, match=r"expected a compiled_grad\.Generator, and got torch"):
        list(data.DataLoader([1, 2, 3], generator=torch.Generator(), **options))
