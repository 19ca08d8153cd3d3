"""Where a compiled function's time goes."""

from collections.abc import Callable
from typing import Any

from .autograd.missing import Report
from .runtime.profiler import profile_graph
from .tracing.arguments import Arguments
from .tracing.compiled import uncompiled


def profile(function: Callable[..., Any], /, *args: Any, **keywords: Any) -> Report:
    """Report the slowest kernels of `function(*args)`, each with its source line. No tensor is changed."""
    program, states = uncompiled(function).find(Arguments(args, keywords))
    inputs = []
    for buffer in program.buffers:
        member, type = buffer.members[0], buffer.storage.type
        state = states[member.index]
        start = state.layout.offset - member.layout.offset
        inputs.append(state.variable.storage.data.reshape(-1)[start : start + type.size].reshape(type.shape))
    return Report(profile_graph(program.graph, program.target, inputs))
