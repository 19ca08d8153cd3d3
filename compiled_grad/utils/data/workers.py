"""Processes that load batches ahead. Each answers its tasks in order, and they take turns."""

import contextlib
import io
import multiprocessing
import os
import pickle
import queue
import random
import signal
import sys
import threading
import time
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

import numpy as np

from ...core.devices import set_num_threads
from ...core.tensor import Tensor, any_state
from ...ir.errors import ProgramError
from ...ops.random import manual_seed

_GRACE = 5.0  # seconds in which a worker may finish its batch before it is killed


@dataclass(frozen=True)
class WorkerInfo:
    """What `get_worker_info` tells a dataset of the worker that it is in."""

    id: int
    num_workers: int
    seed: int
    dataset: Any


class Job(NamedTuple):
    """What each worker is started with."""

    dataset: Any
    fetch: Callable[[Any], Any]
    stream: Iterable[Any] | None  # what to fetch, if each worker finds that for itself
    prepare: Callable[[int], None] | None


_info: WorkerInfo | None = None


def get_worker_info() -> WorkerInfo | None:
    """In a loader's worker, its `id`, `num_workers`, `seed` and copy of the `dataset`. Elsewhere None."""
    return _info


class Workers(Iterator[Any]):
    """The batches of the pass that `start` began last."""

    def __init__(
        self, job: Job, count: int, seed: int, method: Any, timeout: float, persistent: bool
    ) -> None:
        self._timeout, self._persistent = timeout or None, persistent
        self._pipes: list[Connection] = []
        self._processes: list[Any] = []
        self._owing = deque[int]()  # the worker of each unanswered task
        self._pass = 0
        self.close = weakref.finalize(self, _close, self._pipes, self._processes, os.getpid())
        context = _context(method)
        for number in range(count):
            ours, theirs = context.Pipe()
            info = WorkerInfo(number, count, seed + number, job.dataset)
            process = context.Process(target=_work, args=(theirs, job, info), daemon=True)
            with theirs:
                process.start()
            self._pipes.append(ours)
            self._processes.append(process)

    def start(self, tasks: Iterable[Any], ahead: int) -> None:
        while self._owing:
            self._receive(self._owing.popleft())
        self._tasks, self._pass = iter(tasks), self._pass + 1
        for task in range(ahead * len(self._pipes)):
            self._ask(task % len(self._pipes))

    def __next__(self) -> Any:
        while self._owing:
            batch, error = pickle.loads(self._receive(worker := self._owing.popleft()))
            if isinstance(error, StopIteration):
                continue
            self._ask(worker)
            if error is not None:
                raise error
            return batch
        if not self._persistent:
            self.close()
        raise StopIteration

    def _ask(self, worker: int) -> None:
        with contextlib.suppress(StopIteration):
            task = self._pass, next(self._tasks)
            with contextlib.suppress(ConnectionError):  # its death is reported when its answer is due
                self._pipes[worker].send(task)
            self._owing.append(worker)

    def _receive(self, worker: int) -> bytes:
        try:
            if not self._pipes[worker].poll(self._timeout):
                self._processes[worker].kill()
                raise ProgramError(f"DataLoader timed out after {self._timeout} seconds")
            return self._pipes[worker].recv_bytes()
        except BaseException as error:
            self.close()  # an answer is lost or half read, so the later ones would be out of step
            if isinstance(error, EOFError | OSError):
                code = self._processes[worker].exitcode
                raise ProgramError(
                    f"DataLoader worker {worker} exited unexpectedly, with code {code}"
                ) from None
            raise


def _context(method: Any) -> Any:
    """Linux forks by default. Since Python 3.14 its default needs a guard for `__main__`, and no lambdas."""
    defaults = None, multiprocessing.get_all_start_methods()[0]
    if method is None and sys.platform == "linux" and multiprocessing.get_start_method(True) in defaults:
        method = "fork"
    return method if hasattr(method, "Process") else multiprocessing.get_context(method)


def _close(pipes: list[Connection], processes: list[Any], owner: int) -> None:
    if os.getpid() != owner:
        return
    for pipe in pipes:
        with contextlib.suppress(ConnectionError):
            pipe.send(None)
    deadline = time.monotonic() + _GRACE
    for pipe, process in zip(pipes, processes):
        process.join(max(0, deadline - time.monotonic()))
        process.kill()
        process.join()
        pipe.close()


def _work(pipe: Connection, job: Job, info: WorkerInfo) -> None:
    _become(info)
    answers = queue.SimpleQueue[bytes]()  # a thread sends them, so that loading need not wait for the reader
    threading.Thread(target=_send, args=(pipe, answers), daemon=True).start()
    prepare, current = job.prepare, 0
    for number, task in _tasks(pipe):
        try:
            if prepare:
                prepare(info.id)
                prepare = None
            if job.stream is not None and number != current:
                stream, current = iter(job.stream), number
            answers.put(_pickled((job.fetch(task if job.stream is None else next(stream)), None)))
        except Exception as error:
            answers.put(_pickled((None, _portable(error, info.id))))


def _become(info: WorkerInfo) -> None:
    global _info
    _info = info
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    set_num_threads(1)
    manual_seed(info.seed)
    random.seed(info.seed)
    np.random.seed(np.random.SeedSequence(info.seed).generate_state(4))
    # A dataset that was written for PyTorch draws from it, and asks it for its share.
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
        torch.manual_seed(info.seed)
        torch.utils.data._utils.worker._worker_info = info


def _tasks(pipe: Connection) -> Iterator[Any]:
    """Until the parent says None, which overtakes the waiting tasks, or dies."""
    parent: Any = multiprocessing.parent_process()
    waiting = deque[Any]()
    while True:
        while not waiting or pipe.poll():
            if parent.sentinel in wait([pipe, parent.sentinel]) or (task := pipe.recv()) is None:
                return
            waiting.append(task)
        yield waiting.popleft()


def _send(pipe: Connection, answers: queue.SimpleQueue[bytes]) -> None:
    with contextlib.suppress(OSError):
        while True:
            pipe.send_bytes(answers.get())


def _portable(error: Exception, worker: int) -> Exception:
    text = f"in DataLoader worker {worker}:\n{''.join(traceback.format_exception(error))}"
    try:
        copy: Exception = pickle.loads(pickle.dumps(error))
    except Exception:
        return ProgramError(text)
    copy.add_note(text)
    return copy


class _Pickler(pickle.Pickler):
    """Sends tensors by value, and refuses those with a history."""

    def reducer_override(self, item: Any) -> Any:
        if not isinstance(item, Tensor):
            return NotImplemented
        if item.grad_fn is not None:
            raise ProgramError(
                "a tensor's history cannot leave a DataLoader's worker",
                (item.grad_fn.location, "computed here"),
                help="detach() it, or pass num_workers=0",
            )
        state = any_state(item)
        if int(state.layout.size) < int(state.variable.storage.type.size):  # a row must not bring its table
            return item.clone().__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return NotImplemented


def _pickled(item: Any) -> bytes:
    _Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(item)
    return file.getvalue()
