"""A loader's workers behave as PyTorch's do."""

import multiprocessing
import os
import random
import sys
import threading

import numpy as np
import pytest
import torch

import compiled_grad as cg
from compiled_grad.utils.data import DataLoader, TensorDataset

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
forks = pytest.mark.skipif(sys.platform != "linux", reason="only a forked worker can be given a lambda")


class Calls:
    """Sample i is `function(i)`."""

    def __init__(self, function, length=4):
        self.function, self.length = function, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.function(index)


def shards(library):
    class Shards(library.utils.data.IterableDataset):
        def __iter__(self):
            info = library.utils.data.get_worker_info()
            return iter(range(100 * info.id, 100 * info.id + [3, 9, 0][info.id]))

    return Shards()


@forks
@pytest.mark.parametrize("options", [{"batch_size": None}, {"batch_size": 2, "drop_last": True}])
def test_uneven_streams_take_turns(options):
    def batches(library, dataset):
        loader = library.utils.data.DataLoader(dataset, num_workers=3, persistent_workers=True, **options)
        next(iter(loader))  # a pass that is given up
        return [np.asarray(batch).tolist() for _ in range(2) for batch in loader]

    assert batches(cg, shards(cg)) == batches(cg, shards(torch)) == batches(torch, shards(torch))


@forks
@pytest.mark.parametrize("persistent", [False, True])
def test_each_worker_prepares_and_keeps_its_own_copy(persistent):
    def batches(library):
        def prepare(worker):
            info = library.utils.data.get_worker_info()
            counts = iter(range(99))
            info.dataset.function = lambda index: (index, worker, info.num_workers, next(counts))

        options = {"num_workers": 2, "worker_init_fn": prepare, "persistent_workers": persistent}
        loader = library.utils.data.DataLoader(Calls(None, 5), None, **options)
        return [*loader, *loader, library.utils.data.get_worker_info(), loader.dataset.function]

    assert batches(cg) == batches(torch)


@forks
def test_draws_differ_by_worker_and_by_pass_and_follow_the_seed():
    def draws():
        cg.manual_seed(3)
        noise = Calls(
            lambda _: [cg.rand(()).item(), torch.rand(()).item(), np.random.rand(), random.random()], 2
        )
        loader = DataLoader(noise, None, num_workers=2)
        return [number for sample in (*loader, *loader) for number in sample]

    first = draws()
    assert len(set(first)) == 16 and draws() == first


@forks
def test_loading_begins_before_a_batch_is_asked_for():
    reached = multiprocessing.Event()
    batches = iter(
        DataLoader(Calls(lambda i: reached.set() if i == 2 else i), None, num_workers=1, prefetch_factor=3)
    )
    assert reached.wait(60) and list(batches) == [0, 1, None, 3]


@forks
def test_an_error_takes_the_place_of_its_batch():
    batches = iter(DataLoader(Calls(lambda i: 6 // (i - 1)), None, num_workers=2))
    assert next(batches) == -6
    with pytest.raises(ZeroDivisionError, match=r"(?s)worker 1.*6 // \(i - 1\)"):
        next(batches)
    assert list(batches) == [6, 3]


def raise_a_local_error(index):
    class Local(Exception):
        pass

    raise Local("the cause")


@forks
@pytest.mark.parametrize(
    "function, options, error, message",
    [
        (abs, {"worker_init_fn": {}.__getitem__}, KeyError, "worker 0"),
        (raise_a_local_error, {}, RuntimeError, "Local: the cause"),
        (lambda _: threading.Lock(), {}, TypeError, "cannot pickle"),
        (lambda _: cg.ones(1, requires_grad=True) * 2, {}, RuntimeError, "history cannot leave"),
        (lambda _: os._exit(7), {}, RuntimeError, "exited unexpectedly, with code 7"),
        (lambda _: threading.Event().wait(), {"timeout": 0.05}, RuntimeError, "timed out"),
    ],
)
def test_failures(function, options, error, message):
    with pytest.raises(error, match=message):
        list(DataLoader(Calls(function), None, num_workers=1, **options))


@forks
def test_workers_end_with_their_pass():
    others = set(multiprocessing.active_children())
    batches = iter(DataLoader(Calls(lambda _: np.zeros(1 << 18), 99), num_workers=2))
    workers = set(multiprocessing.active_children()) - others
    next(batches)
    del batches
    assert [worker.exitcode for worker in workers] == [0, 0]


def test_spawned_workers_send_a_row_without_its_table():
    table = TensorDataset(cg.arange(6).reshape(3, 2))
    rows = [row for (row,) in DataLoader(table, None, num_workers=1, multiprocessing_context="spawn")]
    assert [(row.tolist(), row.storage_offset()) for row in rows] == [([0, 1], 0), ([2, 3], 0), ([4, 5], 0)]
