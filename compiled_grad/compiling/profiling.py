"""Where a compiled function's time goes."""

from collections.abc import Callable
from typing import Any

from ..autograd.missing import Report
from ..runtime.profiler import profile_graph
from .arguments import Arguments
from .compiled import trace_afresh


def profile(function: Callable[..., Any], /, *args: Any, **keywords: Any) -> Report:
    """Report the slowest kernels of `function(*args)`, each with its source line. No tensor is changed."""
    program, states, _ = trace_afresh(function, Arguments(args, keywords))
    inputs = []
    for buffer in program.buffers:
        (home, start), type = buffer.locate(states), buffer.storage.type
        inputs.append(home.data.reshape(-1)[start : start + type.size].reshape(type.shape))
    return Report(profile_graph(program.graph, program.target, inputs))
