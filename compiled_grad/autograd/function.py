"""Ops whose derivative the user writes."""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from ..core import tree
from ..core.state import State, rewrite_history, write_to_leaf
from ..core.tensor import Tensor, any_state, paired, tensor_of, wrap
from ..guards.origins import Origin, origin_of
from ..ir.alias import may_overlap
from ..ir.context import Location, context, setting
from ..ir.eager.history import OutputStep, Step
from ..ir.eager.trail import Kind, Trail, note
from ..ir.eager.value import Value, full, trail_of
from ..ir.errors import ProgramError, UnsupportedError
from ..ir.sizes import Shape
from ..ir.types import Type
from ..ops.anomalies import run_watched
from ..ops.pairs import stored_value
from ..ops.random import default_state
from .aliased import tie_to_input
from .ctx import FunctionCtx, showing
from .in_python import (
    METHODS,
    apply_in_python,
    call_in_python,
    move_to_python,
    runs_in_python,
    unless_values_are_needed,
)
from .kept import NO_OUTPUT, KeepingStep
from .rerun import Forward
from .watch import ForwardWatch

_TWICE = "trying to differentiate twice a Function that is marked once_differentiable"


class FunctionStep(KeepingStep):
    """One `apply`. Its parents are the arguments' histories, and its derivative is the user's `backward`."""

    __slots__ = ("inputs", "outputs")
    is_op = True

    def __init__(
        self, forward: Forward, ctx: FunctionCtx, parents: Sequence[Step | None], outputs: Sequence[Any]
    ) -> None:
        super().__init__(forward.function, ctx, parents)
        self.inputs, self.outputs = _types(forward.args), _types(outputs)

    def vjp(self, gradient: dict[int, Value], wanted: Sequence[bool]) -> Sequence[Value | None]:
        if NO_OUTPUT in gradient:
            raise ProgramError(_TWICE)
        function, ctx = self.callback.function, self.callback.ctx
        given = [
            _gradient_tensor(gradient.get(i), type) if type and (i in gradient or ctx._materialize) else None
            for i, type in enumerate(self.outputs)
        ]
        with showing(ctx, *self.lend()):
            with setting(location=None):
                if context.transposing and function.jvp is not Function.jvp:
                    returned = _Transposed.apply(function, ctx, self.inputs, *given)
                else:
                    with setting(transposing=False):  # a backward within it need not start at zero
                        returned = self._backward(ctx, given, wanted)
            return self._gradients(returned, wanted)

    def _backward(self, ctx: FunctionCtx, given: Sequence[Tensor | None], wanted: Sequence[bool]) -> Any:
        function = self.callback.function
        if not context.graph:
            return function.backward(ctx, *given)
        owner, method = (vars(ctx)["function"], "jvp") if function is _Transposed else (function, "backward")
        if not runs_in_python(owner, method):
            with unless_values_are_needed(owner, [method]):
                return function.backward(ctx, *given)
        types = {i: parent.type for i, parent in enumerate(self.parents) if parent and wanted[i]}

        def backward(arguments: Any) -> list[Tensor | None]:
            vars(copy := FunctionCtx(())).update(arguments[0])
            found = self._gradients(function.backward(copy, *arguments[1]), wanted)
            return [wrap(x.sum_to(type.shape)) if (x := found[i]) else None for i, type in types.items()]

        name, arguments = f"{owner.__name__}.{method}", (vars(ctx), given)
        results = map(
            wrap, call_in_python(name, getattr(owner, method), backward, arguments, list(types.values()))
        )
        return [
            paired(next(results), type.dtype.is_complex) if type and i in types else None
            for i, type in enumerate(self.inputs)
        ]

    def _gradients(self, returned: Any, wanted: Sequence[bool]) -> list[Value | None]:
        returned = returned if isinstance(returned, tuple | list) else (returned,)
        if len(returned) < len(self.parents) or any(x is not None for x in returned[len(self.parents) :]):
            raise self._fault(f"returned {len(returned)} gradients for {len(self.parents)} inputs")
        return [
            self._checked(x, i) if want and x is not None else None
            for i, (x, want) in enumerate(zip(returned, wanted))
        ]

    def _checked(self, gradient: Any, position: int) -> Value:
        expected: Type = self.inputs[position]  # type: ignore[assignment]
        given = any_state(gradient).tensor_type if isinstance(gradient, Tensor) else None
        fits = given and _is_broadcast_of(given.shape, expected.shape)
        if not fits or gradient.dtype.is_complex > expected.dtype.is_complex:
            found = given or type(gradient).__name__
            raise self._fault(f"returned {found} as the gradient of input {position}, which is {expected}")
        value = stored_value(gradient, expected.dtype)
        if context.transposing and value.step is None:
            raise UnsupportedError(
                f"forward mode differentiates {self.name}.backward, whose result has no history",
                (self.location, "applied here"),
                help="write it with tensor ops on the gradient, or use reverse mode: vjp or jacrev",
            )
        return value

    def _fault(self, what: str) -> ProgramError:
        code = getattr(self.callback.function.backward, "__code__", None)
        return ProgramError(
            f"{self.name}.backward {what}",
            (self.location, "applied here"),
            *([(Location(code.co_filename, code.co_firstlineno), "its backward")] if code else []),
            help="return one gradient for each argument of apply, and None for those that need none",
        )


def _gradient_tensor(value: Value | None, type: Type) -> Tensor:
    return paired(wrap(value or full(0, type.stored.dtype, type.stored.shape)), type.dtype.is_complex)


def _is_broadcast_of(wide: Shape, narrow: Shape) -> bool:
    extra = len(wide) - len(narrow)
    return extra >= 0 and all(n in (m, 1) for n, m in zip(narrow, wide[extra:]))


def _types(items: Sequence[Any]) -> list[Type | None]:
    return [any_state(x).tensor_type if isinstance(x, Tensor) else None for x in items]


class Function:
    """Subclass it with static methods `forward` and `backward`, and call `apply`.

    If they convert tensors to arrays or numbers, a compiled function calls them in Python. A static method
    `outputs_like` asks for that too: it takes the arguments of `apply`, and returns tensors like its results.
    """

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if hasattr(cls, "outputs_like"):
            move_to_python(cls, METHODS)

    @staticmethod
    def forward(*args: Any, **keywords: Any) -> Any:
        """Compute the outputs. What `backward` needs goes on `ctx`."""
        raise UnsupportedError("a Function needs a forward method")

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        """If a subclass has this, its `forward` takes no context."""

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Any) -> Any:
        """Given a gradient for each output, return one, or None, for each input."""
        raise UnsupportedError("a gradient reached a Function that has no backward method")

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        """If a subclass has this, forward mode uses it, and otherwise differentiates `backward`."""

    @classmethod
    def apply(cls, *args: Any, **keywords: Any) -> Any:
        """Call `forward`, and record `backward` as its derivative."""
        if context.anomalies and origin_of(cls) is not Origin.LIBRARY:
            return run_watched(cls.__name__, functools.partial(Function.apply.__func__, cls), args, keywords)  # type: ignore[attr-defined]
        if not context.graph:
            return cls._run_forward(args, keywords)
        if not runs_in_python(cls, "forward"):
            with unless_values_are_needed(cls, METHODS):
                return cls._run_forward(args, keywords)
        return apply_in_python(cls, args, keywords)

    @classmethod
    def _run_forward(cls, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """A method, since the guards read only those, and must see the names that this one uses."""
        separate = cls.setup_context is not Function.setup_context
        if separate or keywords:
            args, keywords = _by_position(cls.forward, args, keywords, takes_ctx=not separate)
        inputs = [any_state(x) if isinstance(x, Tensor) else None for x in args]
        forward = Forward(cls, separate, args, keywords, tuple(bool(x and x.history()) for x in inputs))
        if context.recording and any(forward.needs_input_grad):
            return _record(forward, inputs)
        with setting(recording=False, strict=False):
            return forward.run()[1]


def _record(forward: Forward, inputs: Sequence[State | None]) -> Any:
    parents, name = [x.history() if x else None for x in inputs], forward.function.__name__
    trail = trail_of(name, [x.read() for x in inputs if x], next(filter(None, parents)))
    watch = ForwardWatch()
    # A compiled function that forward calls would use the generator unseen.
    for tensor in (*forward.args, None if context.graph else default_state()):
        if isinstance(tensor, Tensor):
            watch.using(tensor)
    with setting(recording=False, strict=False, watch=watch):
        ctx, outputs = forward.run()
    is_tuple = isinstance(outputs, tuple)
    outputs = list(outputs) if is_tuple else [outputs]
    step, dirty = FunctionStep(forward, ctx, parents, outputs), ctx._dirty
    if not all(_among(x, outputs) for x in dirty):
        raise ProgramError(f"{name}.forward must return each tensor that it marks dirty")
    differentiable = _differentiable(outputs, ctx)
    ctx._dirty = ctx._non_differentiable = ()
    memory = {any_state(outputs[i]).variable.storage for i in differentiable}
    new = [i for i in differentiable if _among(outputs[i], dirty) or not _among(outputs[i], forward.args)]
    positions = weakref.WeakKeyDictionary({outputs[i]._state: i for i in reversed(new)})
    # Forward's own outputs go first, so that only what it left behind is still alive.
    outputs = [
        x if _among(x, dirty) else _output(x, step, i if i in differentiable else None, inputs, trail)
        for i, x in enumerate(outputs)
    ]
    step.keep(forward, watch, positions, memory)
    for i in (i for i in differentiable if _among(outputs[i], dirty)):
        if (state := any_state(outputs[i])).variable.is_leaf:
            raise write_to_leaf(state)
        rewrite_history(state, OutputStep(step, i, state.type))
    return tuple(outputs) if is_tuple else outputs[0]


def _by_position(
    forward: Callable[..., Any], args: tuple[Any, ...], keywords: dict[str, Any], takes_ctx: bool
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Backward returns gradients by position. As in PyTorch, `setup_context` sees the defaults too."""
    if takes_ctx:
        bound = inspect.signature(forward).bind(None, *args, **keywords)
        return bound.args[1:], bound.kwargs
    bound = inspect.signature(forward).bind(*args, **keywords)
    bound.apply_defaults()
    return bound.args, bound.kwargs


def _among(tensor: Any, others: Sequence[Any]) -> bool:
    return any(tensor is other for other in others)


def _differentiable(outputs: Sequence[Any], ctx: FunctionCtx) -> list[int]:
    floats = (i for i, x in enumerate(outputs) if isinstance(x, Tensor) and x.dtype.part.is_floating_point)
    return [i for i in floats if not _among(outputs[i], ctx._non_differentiable)]


def _without_history(output: Any, name: str) -> Any:
    """A tensor inside a list or a dict is no output, and a history of its own would pass `backward` by."""
    leaves, structure = tree.flatten(output)
    if not any(isinstance(leaf, Tensor) for leaf in leaves):
        return output
    how = f"{name}.forward returned it inside a container, and only a tuple's tensors get a gradient"

    def cut(tensor: Tensor) -> Tensor:
        state = any_state(tensor)
        without = State.over(state.variable.storage, state.layout, None, note(Kind.CUT, how, -1))
        return tensor_of(without.paired(state.is_complex))

    return tree.unflatten(structure, (cut(x) if isinstance(x, Tensor) else x for x in leaves))


def _output(
    returned: Any, step: FunctionStep, position: int | None, inputs: Sequence[State | None], trail: Trail
) -> Any:
    """A tensor in the same memory, whose history is the Function."""
    if not isinstance(returned, Tensor):
        return _without_history(returned, step.name)
    made = any_state(returned)
    storage = made.variable.storage
    output = State.over(
        storage, made.layout, None if position is None else OutputStep(step, position, made.type), trail
    )
    aliased = [
        i
        for i, x in enumerate(inputs)
        if x and x.variable.storage is storage and may_overlap(x.layout, made.layout)
    ]
    if aliased and position is not None:
        source = next((i for i in aliased if step.parents[i]), aliased[0])
        tie_to_input(output, inputs[source], step, source, position)  # type: ignore[arg-type]
    return tensor_of(output.paired(made.is_complex))


class _Transposed(Function):
    """A backward whose derivative is `jvp`, since forward mode differentiates a backward at zero."""

    @staticmethod
    def forward(ctx: Any, function: Any, original: FunctionCtx, types: Any, *cotangents: Any) -> Any:
        ctx.function, ctx.original, ctx.made = function, original, original._made
        ctx.named = [name for name, x in vars(original).items() if isinstance(x, Tensor)]
        # What the other ctx shows now, it must show again.
        named = (getattr(original, name) for name in ctx.named)
        ctx.save_for_backward(*ctx.made, *named, *(original._saved_for_forward or original.saved_tensors))
        ctx.set_materialize_grads(original._materialize)
        return tuple(type and _gradient_tensor(None, type) for type in types)

    @staticmethod
    def backward(ctx: Any, *tangents: Any) -> Any:
        saved = iter(ctx.saved_tensors)
        proxies, attributes = list(zip(ctx.made, saved)), dict(zip(ctx.named, saved))
        with showing(ctx.original, attributes | {"_saved": tuple(saved)}, proxies):
            results = ctx.function.jvp(ctx.original, *tangents)
        return None, None, None, *(results if isinstance(results, tuple) else [results])


def once_differentiable(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Marks a `backward` that cannot itself be differentiated."""

    @functools.wraps(backward)
    def refusing(ctx: Any, *gradients: Any) -> Any:
        if not context.recording:
            return backward(ctx, *gradients)
        with setting(recording=False):
            results = backward(ctx, *gradients)
        seen = (*gradients, *ctx.saved_tensors, *ctx._made, *vars(ctx).values())
        sources = [x for x in seen if isinstance(x, Tensor)]
        return _Final.apply(tuple(results) if isinstance(results, list) else results, *sources)

    refusing.once_differentiable = True  # type: ignore[attr-defined]
    return refusing


class _Final(Function):
    """Passes gradients on, and refuses to be differentiated."""

    @staticmethod
    def forward(ctx: Any, results: Any, *sources: Tensor) -> Any:
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        raise ProgramError(_TWICE)
