"""Trade time for memory: keep a function's inputs, and compute the rest again in backward."""

from collections.abc import Callable
from typing import Any

from ..core import tree
from ..core.tensor import Tensor
from ..func.body import Body
from ..func.transform import TransformTrace
from ..ir.context import context
from ..ir.errors import UnsupportedError

__all__ = ["checkpoint"]


def checkpoint(
    function: Callable[..., Any],
    *args: Any,
    use_reentrant: bool | None = None,
    context_fn: Any = None,
    determinism_check: str = "default",
    debug: bool = False,
    early_stop: bool = True,
    preserve_rng_state: bool = True,
    **keywords: Any,
) -> Any:
    """Return `function(*args, **keywords)`, and save for backward only the tensors that it reads.

    The function is traced once, and backward repeats that trace: with the same random numbers, and without
    its writes. So PyTorch's options, which are about running Python code twice, change nothing.
    """
    if context_fn is not None:
        raise UnsupportedError("checkpoint does not support the argument `context_fn`")
    if not context.recording:
        return function(*args, **keywords)
    trace = TransformTrace(Body("checkpoint"))
    with trace.inside():
        leaves, structure = tree.flatten(function(*args, **keywords))
    tensors = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, Tensor)}
    for i, result in zip(tensors, trace.returned(list(tensors.values()), [function, args, keywords])):
        leaves[i] = result
    return tree.unflatten(structure, leaves)
