"""`backward` and `grad`: seed a history, walk it, and hand out the gradients."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ..core.state import is_read, reader, receiver
from ..core.tensor import Tensor, any_state, current_trace, grad_of, paired, set_grad, wrap
from ..core.trace import Crossing
from ..ir.context import context, here, setting
from ..ir.eager.history import Step
from ..ir.eager.value import Value, full
from ..ir.errors import ArgumentError, ProgramError
from ..ir.primitives.memory import copy
from ..ops.sparse import SparseTensor
from ..passes.autodiff.backward import Seeds, backpropagate
from .hooks import PostHook
from .missing import no_history, unreached


class Finisher:
    """A hook that leaves its gradient alone. `finish` runs once backward has set every `.grad`.

    If that backward is traced, `finish` waits until the whole function has run.
    """

    _numbers = itertools.count()

    def __init__(self) -> None:
        self.number = next(self._numbers)  # several run in the order in which they were made

    def __call__(self, gradient: Value) -> Value:
        return gradient

    def finish(self) -> None:
        raise NotImplementedError


def _listed(tensors: Any) -> list[Any]:
    is_one = isinstance(tensors, Tensor | np.ndarray) or not isinstance(tensors, Iterable)
    return [tensors] if is_one else list(tensors)


def _seeds(outputs: Any, gradients: Any) -> Seeds:
    states = [any_state(output) for output in _listed(outputs)]
    gradients = [None] * len(states) if gradients is None else _listed(gradients)
    if len(gradients) != len(states):
        raise ProgramError(f"got {len(states)} tensors and {len(gradients)} gradients")
    seeds = []
    for state, gradient in zip(states, gradients):
        step, (shape, dtype) = state.history(), state.tensor_type
        if step is None:
            raise no_history(state)
        if gradient is None and state.is_complex:
            raise ProgramError(
                "grad can be implicitly created only for real scalar outputs, and this one is complex",
                help="take its abs() or its .real, or pass a gradient",
            )
        if gradient is None and state.layout.size != 1:
            raise ProgramError(
                f"grad can be implicitly created only for scalar outputs, and this one has shape {shape}",
                help="reduce it with sum() or mean(), or pass a gradient of its shape",
            )
        if gradient is None:
            seed = full(1, dtype, shape)
            seed.storage.device = state.device
        elif (given := any_state(gradient).tensor_type).shape != shape:
            raise ProgramError(f"the gradient has shape {given.shape}, and the output has shape {shape}")
        elif given.dtype.is_complex != dtype.is_complex:
            raise ProgramError(f"the gradient is {given.dtype.name}, and the output is {dtype.name}")
        else:
            seed = any_state(gradient).read().cast(dtype.part)
        seeds.append((step, seed))
    return seeds


def _targets(inputs: Any) -> list[Step]:
    steps = []
    for state in map(any_state, _listed(inputs)):
        if (step := state.history()) is None:
            raise no_history(state, "one of the differentiated tensors does not require grad")
        steps.append(receiver(step))
    if not steps:
        raise ArgumentError("`inputs` is empty")
    return steps


def propagate(
    seeds: Seeds, targets: Sequence[Step] | None, retain: bool, create_graph: bool
) -> dict[Step, Value]:
    """Without targets, the gradients that someone can read."""
    if context.trace:
        return current_trace().propagate(seeds, targets, retain, create_graph)
    if targets is None:
        return backpropagate(seeds, None, is_read, retain, create_graph)
    return backpropagate(seeds, set(targets), retain=retain, create_graph=create_graph)


def accumulate(gradients: dict[Step, Value], create_graph: bool) -> None:
    hooks = [hook for step in gradients for hook in step.hooks or ()]
    with setting(recording=create_graph, hidden=False):
        if any(isinstance(hook, PostHook) for hook in hooks):  # it may write to memory that gradients share
            gradients = {step: copy(gradients.pop(step)) for step in list(reversed(gradients))}
        while gradients:
            step, gradient = gradients.popitem()
            if (state := reader(step)) is None:
                continue
            if (old := grad_of(state)) is None:
                order = state.layout.order if state.layout.is_dense else None
                set_grad(state, paired(wrap(gradient, order, state.device), state.is_complex))
            elif create_graph or step is not state.leaf:
                total = any_state(old).read() + gradient
                set_grad(state, paired(wrap(total, None, state.device), state.is_complex))
            else:
                any_state(old).write(any_state(old).read() + gradient)
            for hook in [hook for hook in step.hooks or () if isinstance(hook, PostHook)]:
                hook.function(hook.tensor)
    finish({hook for hook in hooks if isinstance(hook, Finisher)})


def resume(crossing: Crossing, seeds: Seeds) -> None:
    """Go on with a backward outside the trace in which it began."""
    with setting(location=crossing.location):
        accumulate(propagate(seeds, None, crossing.retain, crossing.create_graph), crossing.create_graph)


def finish(finishers: Iterable[Finisher]) -> None:
    for finisher in sorted(finishers, key=lambda finisher: finisher.number):
        if context.trace:
            current_trace().finishers[finisher] = here()
        else:
            finisher.finish()


def backward(
    tensors: Any,
    grad_tensors: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Any = None,
) -> None:
    """Add the gradients of `tensors` to the `.grad` of what they were computed from."""
    seeds, targets = _seeds(tensors, grad_tensors), None if inputs is None else _targets(inputs)
    retain = create_graph if retain_graph is None else retain_graph
    accumulate(propagate(seeds, targets, retain, create_graph), create_graph)


def _tensor_backward(
    self: Tensor,
    gradient: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Any = None,
) -> None:
    """Add this tensor's gradients to the `.grad` of what it was computed from."""
    backward(self, gradient, retain_graph, create_graph, inputs)


Tensor.backward = _tensor_backward  # type: ignore[method-assign, assignment]


def grad(
    outputs: Any,
    inputs: Any,
    grad_outputs: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool | None = None,
    materialize_grads: bool = False,
) -> tuple[Any, ...]:
    """Return the gradients of `outputs` with respect to `inputs`, and change no `.grad`."""
    outputs, given = _listed(outputs), _listed(inputs)
    inputs = [x.entries if isinstance(x, SparseTensor) else x for x in given]
    seeds, targets = _seeds(outputs, grad_outputs), _targets(inputs)
    retain = create_graph if retain_graph is None else retain_graph
    gradients = propagate(seeds, targets, retain, create_graph)
    results: list[Tensor | None] = []
    for tensor, target in zip(inputs, targets):
        if target in gradients:
            state = any_state(tensor)
            results.append(paired(wrap(gradients[target], None, state.device), state.is_complex))
        elif materialize_grads:
            results.append(tensor.new_zeros(tensor.shape, requires_grad=create_graph))
        elif allow_unused:
            results.append(None)
        else:
            raise unreached(any_state(outputs[0]), any_state(tensor))
    return tuple(
        x._as_gradient(g) if isinstance(x, SparseTensor) and g is not None else g
        for x, g in zip(given, results)
    )
