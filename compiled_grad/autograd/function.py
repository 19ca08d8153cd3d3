"""Ops whose derivative the user writes."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from .. import tree
from ..ir.alias import may_overlap
from ..ir.context import Location, context, setting
from ..ir.errors import ProgramError, UnsupportedError
from ..ir.history import OutputStep, Step
from ..ir.sizes import Shape
from ..ir.types import NOTHING, Type
from ..ir.value import Value, full, trail_of
from ..passes.autodiff.variable import Variable
from ..state import State, rewrite_history, write_to_leaf
from ..tensors import Tensor, read, state_of, tensor_of, wrap
from .aliased import tie_to_input


class FunctionCtx:
    """What `forward` leaves for `backward`. Any attribute may be set on it."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self.saved_tensors: tuple[Any, ...] = ()
        self._saved_for_forward: tuple[Any, ...] = ()
        self._dirty: Sequence[Tensor] = ()
        self._non_differentiable: Sequence[Tensor] = ()
        self._materialize = True

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        """Keep the tensors as they are now, for `saved_tensors`."""
        self.saved_tensors = tensors

    def save_for_forward(self, *tensors: Tensor | None) -> None:
        """These are the `saved_tensors` that `jvp` sees."""
        self._saved_for_forward = tensors

    def mark_dirty(self, *tensors: Tensor) -> None:
        """These inputs were changed in place. Each must be returned too."""
        self._dirty = tensors

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        """These outputs get no history."""
        self._non_differentiable = tensors

    def set_materialize_grads(self, value: bool) -> None:
        """Whether an output that no gradient reaches gets zeros, or None."""
        self._materialize = value


class FunctionStep(Step):
    """Its saved values are the tensors on the context, by their place among its leaves."""

    __slots__ = ("context", "function", "inputs", "outputs", "results", "structure")

    def __init__(
        self,
        function: type[Function],
        parents: Sequence[Step | None],
        inputs: Sequence[Any],
        outputs: Sequence[Any],
    ) -> None:
        super().__init__(function.__name__, parents, NOTHING)
        self.function, self.inputs, self.outputs = function, _types(inputs), _types(outputs)
        self.results: dict[int, int] = {}  # which output each saved value is, if any

    def keep(self, ctx: FunctionCtx, outputs: dict[int, Tensor]) -> None:
        leaves, self.structure = tree.flatten(vars(ctx))
        self.context = [None if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        for name, leaf in enumerate(leaves):
            if isinstance(leaf, Tensor):
                position = next((i for i, output in outputs.items() if output is leaf), None)
                if position is not None:
                    self.results[name] = position
                self.save(name, read(leaf) if position is None else read(leaf).with_step(None))

    def callbacks(self) -> list[Any]:
        return [*super().callbacks(), self.function, self.context]

    def result_step(self, name: int) -> Step | None:
        return OutputStep(self, self.results[name], self.saved[name].type) if name in self.results else None

    def pull(self, gradient: dict[int, Value], wanted: Sequence[bool]) -> Sequence[Value | None]:
        ctx = FunctionCtx(())
        leaves = (
            _lend(self.recall(name)) if name in self.saved else x for name, x in enumerate(self.context)
        )
        vars(ctx).update(tree.unflatten(self.structure, leaves))
        given = [
            wrap(gradient.get(i) or full(0, type.dtype, type.shape))
            if type and (i in gradient or ctx._materialize)
            else None
            for i, type in enumerate(self.outputs)
        ]
        with setting(location=None):
            if context.transposing and self.function.jvp is not Function.jvp:
                returned = _Transposed.apply(self, vars(ctx), *given)
            else:
                returned = self.function.backward(ctx, *given)
        returned = returned if isinstance(returned, tuple | list) else (returned,)
        if len(returned) < len(self.parents) or any(x is not None for x in returned[len(self.parents) :]):
            raise self._fault(f"returned {len(returned)} gradients for {len(self.parents)} inputs")
        return [
            self._checked(x, i) if want and x is not None else None
            for i, (x, want) in enumerate(zip(returned, wanted))
        ]

    def _checked(self, gradient: Any, position: int) -> Value:
        expected: Type = self.parents[position].type  # type: ignore[union-attr]
        value = read(gradient) if isinstance(gradient, Tensor) else None
        if value is None or not _is_broadcast_of(value.shape, expected.shape):
            found = value.type if value else type(gradient).__name__
            raise self._fault(f"returned {found} as the gradient of input {position}, which is {expected}")
        if context.transposing and value.step is None:
            raise UnsupportedError(
                f"forward mode differentiates {self.name}.backward, whose result has no history",
                (self.location, "applied here"),
                help="write it with tensor ops on the gradient, or use reverse mode: vjp or jacrev",
            )
        return value.cast(expected.dtype)

    def _fault(self, what: str) -> ProgramError:
        code = getattr(self.function.backward, "__code__", None)
        return ProgramError(
            f"{self.name}.backward {what}",
            (self.location, "applied here"),
            *([(Location(code.co_filename, code.co_firstlineno), "its backward")] if code else []),
            help="return one gradient for each argument of apply, and None for those that need none",
        )


def _is_broadcast_of(wide: Shape, narrow: Shape) -> bool:
    extra = len(wide) - len(narrow)
    return extra >= 0 and all(n in (m, 1) for n, m in zip(narrow, wide[extra:]))


def _types(items: Sequence[Any]) -> list[Type | None]:
    return [state_of(x).type if isinstance(x, Tensor) else None for x in items]


def _lend(value: Value) -> Tensor:
    """A saved value as a tensor, without a copy."""
    value.storage.owned = True
    return tensor_of(State.over(value.storage, value.layout, value.step if context.recording else None))


class Function:
    """Subclass it with static methods `forward` and `backward`, and call `apply`."""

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
        separate = cls.setup_context is not Function.setup_context
        if separate or keywords:
            args, keywords = _by_position(cls.forward, args, keywords, takes_ctx=not separate)
        inputs = [state_of(x) if isinstance(x, Tensor) else None for x in args]
        values = [x.read() for x in inputs if x]
        trail = trail_of(cls.__name__, values, next((x.step for x in values if x.step), None))
        del values  # or a write in forward would copy them
        parents = [x.history() if x and context.recording else None for x in inputs]
        ctx = FunctionCtx(tuple(bool(x and x.history()) for x in inputs))
        # Forward keeps a hidden history, so that what it leaves on ctx can be differentiated.
        written: dict[Variable, Any] = {}
        try:
            with setting(recording=any(parents), hidden=written, strict=False):
                result = cls.forward(*args, **keywords) if separate else cls.forward(ctx, *args, **keywords)
                cls.setup_context(ctx, args, result)
            if not any(parents):
                return result
            outputs = list(result) if isinstance(result, tuple) else [result]
            step = FunctionStep(cls, parents, args, outputs)
            differentiable = _differentiable(outputs, ctx)
            dirty, ctx._dirty, ctx._non_differentiable = ctx._dirty, (), ()
            step.keep(
                ctx, {i: x for i, x in differentiable.items() if _among(x, dirty) or not _among(x, args)}
            )
        finally:
            for variable, (head, trail_before) in written.items():
                variable.head, variable.trail = head, trail_before
        if not all(_among(x, outputs) for x in dirty):
            raise ProgramError(f"{cls.__name__}.forward must return each tensor that it marks dirty")
        for i, output in enumerate(outputs):
            if i in differentiable and _among(output, dirty):
                if state_of(output).variable.is_leaf:
                    raise write_to_leaf(state_of(output))
                rewrite_history(state_of(output), OutputStep(step, i, state_of(output).type))
            elif not isinstance(output, Tensor):
                outputs[i] = _without_history(output, cls.__name__)
            elif not _among(output, dirty):
                outputs[i] = _output(state_of(output), step, i if i in differentiable else None, inputs)
                outputs[i]._state.variable.trail = trail
        return tuple(outputs) if isinstance(result, tuple) else outputs[0]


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


def _differentiable(outputs: Sequence[Any], ctx: FunctionCtx) -> dict[int, Tensor]:
    tensors = {i: x for i, x in enumerate(outputs) if isinstance(x, Tensor) and x.dtype.is_floating_point}
    return {i: x for i, x in tensors.items() if not _among(x, ctx._non_differentiable)}


def _without_history(output: Any, name: str) -> Any:
    """A tensor inside a list or a dict is no output, and its hidden history would pass `backward` by."""
    leaves, structure = tree.flatten(output)
    if not any(isinstance(leaf, Tensor) for leaf in leaves):
        return output
    how = f"{name}.forward returned it inside a container, and only a tuple's tensors get a gradient"
    leaves = [tensor_of(state_of(x).detached(how)) if isinstance(x, Tensor) else x for x in leaves]
    return tree.unflatten(structure, leaves)


def _output(made: State, step: FunctionStep, position: int | None, inputs: Sequence[State | None]) -> Tensor:
    """A tensor in the same memory, whose history is the Function."""
    storage = made.variable.storage
    output = State.over(
        storage, made.layout, None if position is None else OutputStep(step, position, made.type)
    )
    aliased = [
        i
        for i, x in enumerate(inputs)
        if x and x.variable.storage is storage and may_overlap(x.layout, made.layout)
    ]
    if aliased and position is not None:
        source = next((i for i in aliased if step.parents[i]), aliased[0])
        tie_to_input(output, inputs[source], step, source, position)  # type: ignore[arg-type]
    return tensor_of(output)


class _Transposed(Function):
    """Forward mode differentiates a backward at zero. This stands for one whose derivative is `jvp`."""

    @staticmethod
    def forward(ctx: Any, step: FunctionStep, attributes: dict[str, Any], *cotangents: Any) -> Any:
        ctx.function, ctx.attributes = step.function, attributes
        ctx.set_materialize_grads(attributes["_materialize"])
        return tuple(type and wrap(full(0, type.dtype, type.shape)) for type in step.inputs)

    @staticmethod
    def backward(ctx: Any, *tangents: Any) -> Any:
        original = FunctionCtx(())
        vars(original).update(ctx.attributes)
        original.saved_tensors = original._saved_for_forward or original.saved_tensors
        results = ctx.function.jvp(original, *tangents)
        return None, None, *(results if isinstance(results, tuple) else [results])


def once_differentiable(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Marks a `backward` that cannot itself be differentiated."""

    @functools.wraps(backward)
    def refusing(ctx: Any, *gradients: Any) -> Any:
        if not context.recording:
            return backward(ctx, *gradients)
        with setting(recording=False):
            results = backward(ctx, *gradients)
        sources = [x for x in tree.flatten((gradients, vars(ctx)))[0] if isinstance(x, Tensor)]
        return _Final.apply(tuple(results) if isinstance(results, list) else results, *sources)

    return refusing


class _Final(Function):
    @staticmethod
    def forward(ctx: Any, results: Any, *sources: Tensor) -> Any:
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        raise ProgramError("trying to differentiate twice a Function that is marked once_differentiable")
