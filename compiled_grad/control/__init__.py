"""Loops and branches that are part of a compiled graph. Uncompiled, they are Python's own.

What a loop carries is passed by value. A tensor that its body captures is read and written in place.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ..core import tree
from ..core.tensor import Tensor, read
from ..ir.context import context
from ..ir.eager.value import Value, full
from ..ir.errors import ArgumentError, ProgramError
from ..ir.primitives.control import UNBOUNDED, check
from ..ir.types import int64
from ..ops.arguments import axis_of, integer
from ..ops.creation import as_tensor
from ..ops.yielding import weakened
from .bounds import count_iterations, end_of
from .carry import Carry, Nesting, as_tensors
from .iterations import run_iterations
from .transform import recomputed

__all__ = ["cond", "fori_loop", "scan", "while_loop"]
_NOTHING: Any = object()


def fori_loop(
    lower: Any,
    upper: Any,
    body_fun: Callable[..., Any],
    init_val: Any = _NOTHING,
    *,
    checkpoints: int | None = None,
) -> Any:
    """`for t in range(lower, upper): val = body_fun(t, val)`, where `t` is a 0-d tensor. Returns `val`.

    Without `init_val` it calls `body_fun(t)`. With `checkpoints`, backward keeps at most that many states.
    """
    if (slots := _slots(checkpoints)) and not context.graph:
        ends = end_of(lower), end_of(upper)
        return recomputed("fori_loop", fori_loop, *ends, body_fun, init_val, checkpoints=slots)
    carry = Carry("fori_loop", None if init_val is _NOTHING else init_val)
    first, stop = end_of(lower), end_of(upper)
    times, limit = count_iterations(first, stop)

    def iteration(index: Tensor) -> None:
        if init_val is _NOTHING:
            body_fun(weakened(index + first))
        else:
            carry.set(body_fun(weakened(index + first), carry.get()))

    run_iterations("fori_loop", body_fun, times, iteration, limit, checkpoints=slots, first=first)
    return carry.get()


def scan(
    combine_fn: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    *,
    dim: int = 0,
    reverse: bool = False,
    checkpoints: int | None = None,
) -> tuple[Any, Any]:
    """`carry, y = combine_fn(carry, x)` for each slice `x` of `xs`. Returns the carry and all `y`s.

    With `checkpoints`, backward keeps at most that many states, and computes the others again.
    """
    if (slots := _slots(checkpoints)) and not context.graph:
        return recomputed(
            "scan", scan, combine_fn, init, xs, length, dim=dim, reverse=reverse, checkpoints=slots
        )
    leaves, structure = tree.flatten(xs)
    sequences = [None if x is None else _leading(as_tensor(x), dim) for x in leaves]
    times = _length(sequences, length)
    carry, forms = Carry("scan", init), list[Nesting]()

    def iteration(index: Tensor) -> list[Value]:
        slices = (None if x is None else x[index] for x in sequences)
        returned = combine_fn(carry.get(), tree.unflatten(structure, slices))
        if not isinstance(returned, tuple | list) or len(returned) != 2:
            raise ProgramError("the function given to scan must return a pair: the new carry, and an output")
        ys = as_tensors("scan", returned[1])
        if context.graph or not forms:  # of a body's traces, only the last counts
            forms[:] = [Nesting(ys)]
        forms[0].admit(ys, "the outputs of scan must be alike: one is {}, and another {}")
        outputs = forms[0].values(ys)
        carry.set(returned[0])
        return outputs

    stacked = run_iterations("scan", combine_fn, times, iteration, reverse=reverse, checkpoints=slots)
    return carry.get(), forms[0].rebuild(stacked)


def _slots(checkpoints: int | None) -> int:
    """0 if no backward will want any."""
    if checkpoints is not None and integer(checkpoints) < 1:
        raise ArgumentError(f"checkpoints must be None or positive, not {checkpoints}")
    return int(checkpoints) if checkpoints and context.recording else 0


def _leading(x: Tensor, dim: int) -> Tensor:
    if not x.ndim:
        raise ProgramError("scan cannot take slices of a 0-d tensor")
    return x.movedim(axis_of(dim, x.ndim), 0)


def _length(sequences: Sequence[Tensor | None], length: int | None) -> Any:
    lengths = [x.shape[0] for x in sequences if x is not None] + ([] if length is None else [integer(length)])
    if not lengths or any(other != lengths[0] for other in lengths) or lengths[0] < 1:
        raise ArgumentError(f"scan needs one length of 1 or more, from `xs` or `length`, and got {lengths}")
    return lengths[0]


def while_loop(
    cond_fn: Callable[..., Any],
    body_fn: Callable[..., Any],
    carried_inputs: Any,
    *,
    max_steps: int | None = None,
) -> Any:
    """`while cond_fn(*values): values = body_fn(*values)`. Returns the values.

    Compiled, it can be differentiated only with `max_steps`. Needing more steps than that is an error.
    """
    is_several = isinstance(carried_inputs, tuple | list)
    carry = Carry("while_loop", tuple(carried_inputs) if is_several else (carried_inputs,))
    times = UNBOUNDED if max_steps is None else integer(max_steps)
    if not 0 <= times <= UNBOUNDED:
        raise ArgumentError(f"max_steps must lie between 0 and {UNBOUNDED:,}, and is {max_steps}")
    goes_on = _truth("while_loop", cond_fn(*carry.get())).clone()
    limit = goes_on * times

    def iteration(index: Tensor) -> None:
        returned = body_fn(*carry.get())
        carry.set(tuple(returned) if is_several and isinstance(returned, tuple | list) else (returned,))
        goes_on.copy_(_truth("while_loop", cond_fn(*carry.get())))
        limit.copy_(limit.where(goes_on, index + 1))

    run_iterations("while_loop", (cond_fn, body_fn), times, iteration, limit)
    bound = "the limit of {detail}" if max_steps is None else "max_steps={detail}"
    message = f"the condition of while_loop still holds after {bound} steps"
    check(~read(goes_on), full(times, int64), kind="runtime", message=message)
    return carry.get() if is_several else carry.get()[0]


def cond(
    pred: Any, true_fn: Callable[..., Any], false_fn: Callable[..., Any], operands: Sequence[Any] = ()
) -> Any:
    """`true_fn(*operands) if pred else false_fn(*operands)`, as new tensors. Only that branch runs."""
    if not isinstance(pred, Tensor) or not context.graph:
        holds = _truth("cond", pred) if isinstance(pred, Tensor) else pred
        return Carry("cond", (true_fn if holds else false_fn)(*operands)).get()
    holds, made = _truth("cond", pred), list[Carry]()

    def iteration(branch: Callable[..., Any], index: Tensor) -> None:
        returned = branch(*operands)
        if not made:
            made.append(Carry.like("cond", returned))
        made[0].set(returned, "the branches of cond must return the same: one returns {}, and the other {}")

    limits = holds.long(), (~holds).long()
    for branch, limit in zip((true_fn, false_fn), limits):
        run_iterations("cond", (branch, operands), 1, partial(iteration, branch), limit, first=None)
    return made[0].get()


def _truth(name: str, given: Any) -> Any:
    condition = as_tensor(given)
    if condition.numel() != 1:
        raise ProgramError(
            f"the condition of {name} must be one element, and has shape {tuple(condition.shape)}"
        )
    return condition.detach().reshape(()).bool()
