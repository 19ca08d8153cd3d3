"""Trade time for memory: keep a function's inputs, and compute the rest again in backward."""

from collections.abc import Callable, Iterable
from typing import Any

from ..control.transform import recomputed
from ..ir.context import context
from ..ir.errors import ArgumentError, UnsupportedError

__all__ = ["checkpoint", "checkpoint_sequential"]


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
    return recomputed("checkpoint", function, *args, **keywords)


def checkpoint_sequential(
    functions: Iterable[Callable[[Any], Any]],
    segments: int,
    input: Any,
    use_reentrant: bool | None = None,
    *,
    preserve_rng_state: bool = True,
) -> Any:
    """Apply the functions in turn, in that many segments. Each but the last is under `checkpoint`."""
    layers = list(functions)
    if segments < 1 or segments > len(layers):
        raise ArgumentError(f"segments must lie between 1 and {len(layers)}, and is {segments}")

    def run(segment: Iterable[Callable[[Any], Any]], x: Any) -> Any:
        for layer in segment:
            x = layer(x)
        return x

    length = len(layers) // segments
    last = length * (segments - 1)
    for start in range(0, last, length):
        input = checkpoint(run, layers[start : start + length], input)
    return run(layers[last:], input)
