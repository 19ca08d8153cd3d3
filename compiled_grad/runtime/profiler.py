"""Time each kernel of a graph by itself, in the order of a real call."""

import time
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from ..ir.context import Location
from ..ir.errors import render
from ..ir.graph import Graph, Node
from ..ir.types import Array
from ..passes.emit.callbacks import callback_in
from ..passes.emit.custom import call_in
from ..passes.emit.module import STEP
from ..passes.emit.nest import Nest
from ..passes.kernels.launches import parts_of
from ..passes.pipeline import lower
from .executable import Executable
from .targets import backend

_RUNS, _SHOWN = 10, 20


def _describe(kernel: Node) -> str:
    return " beside ".join(
        map(_describe_part, parts_of(kernel.attrs["body"], kernel.attrs.get("starts", ())))
    )


def _describe_part(body: Graph) -> str:
    if call := call_in(body):
        return str(call.attrs["name"])
    if callback := callback_in(body):
        return f"{callback.attrs['function'].name}, in Python"
    work = (x for x in body.nodes if x.kind not in ("view", "generator") and not x.is_effect)
    ops = dict.fromkeys(node.op for node in work)
    return f"{', '.join(ops) or 'copy'} over {'x'.join(map(str, Nest(body).shape)) or 1}"


def profile_graph(graph: Graph, target: str, arguments: Sequence[Array]) -> str:
    """A report of the slowest kernels. The graph runs on copies of the arguments."""
    executable = Executable(graph, target, stepwise=True)
    lowered, memory = lower(graph, backend(target).machine), executable.memory
    kernels = [node for node in lowered.all_nodes() if node.op == "kernel"]
    storages = [memory.allocate(type) for type in (*executable.input_types, *executable.output_types)]
    kept = executable.keep(storages)
    seconds = np.zeros((_RUNS, len(kernels) + 1))  # the last step runs nothing, and shows the call's own cost
    for run in seconds:
        for storage, argument in zip(storages, arguments):
            storage.data[...] = argument
        for step in (len(kernels), *range(len(run))):  # the first takes the arguments to the device
            start = time.perf_counter()
            executable.invoke(kept, [], {STEP: step})
            if memory.queue:
                memory.queue.synchronize()
            run[step] = time.perf_counter() - start
    *typical, overhead = np.median(seconds, axis=0)
    times: dict[tuple[Location, str], list[float]] = defaultdict(list)
    for kernel, taken in zip(kernels, typical):
        times[kernel.location, _describe(kernel)].append(1000 * max(taken - overhead, 0))
    totals = Counter({key: sum(each) for key, each in times.items()})
    places = [
        (location, f"{total:.3f} ms in {len(times[location, what])} x {what}")
        for (location, what), total in totals.most_common(_SHOWN)
    ]
    return render(
        f"{len(kernels)} kernels take {totals.total():.3f} ms, each run alone; the slowest:", places
    )
