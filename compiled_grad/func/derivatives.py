"""Derivatives as functions. Each runs `func` once, as ordinary code, and then walks its history."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..core import tree
from ..core.state import State
from ..core.tensor import Tensor, any_state, paired, tensor_of, wrap
from ..ir.context import context, setting
from ..ir.eager.history import Leaf, Step
from ..ir.eager.value import Value, full
from ..ir.errors import ProgramError
from ..ir.types import Type, no_complex
from ..ops.pairs import stored_value
from ..passes.autodiff.backward import unanchored
from .pullback import Pullback, differentiating, still_wanted

Argnums = int | tuple[int, ...]
LinearMap = Callable[[Sequence[Value]], list[Value]]


class NestedTypes(NamedTuple):
    """The types of some tensors, and how they are nested."""

    shown: list[Type]
    structure: tree.Structure

    @classmethod
    def of(cls, leaves: Sequence[Tensor], structure: tree.Structure) -> "NestedTypes":
        return cls([any_state(leaf).tensor_type for leaf in leaves], structure)

    @property
    def types(self) -> list[Type]:
        """Those of their values."""
        return [type.stored for type in self.shown]

    def tensors(self, values: Sequence[Value]) -> Any:
        tensors = (paired(wrap(value), type.dtype.is_complex) for value, type in zip(values, self.shown))
        return tree.unflatten(self.structure, tensors)

    def values(self, nested: Any, name: str) -> list[Value]:
        leaves, structure = tree.flatten(nested)
        if structure != self.structure:
            raise ProgramError(f"the {name}s are not nested like the values that they belong to")
        for given, type in zip(NestedTypes.of(leaves, structure).shown, self.shown):
            if given.shape != type.shape:
                raise ProgramError(f"a {name} has shape {given.shape}, and belongs to a {type}")
            if given.dtype.is_complex > type.dtype.is_complex:
                raise ProgramError(f"a {name} is complex, and belongs to a {type}")
        return [stored_value(leaf, type.dtype) for leaf, type in zip(leaves, self.shown)]


class Linearized(NamedTuple):
    """One call of a function: what it returned, and its derivative there."""

    output: Any
    aux: Any
    inputs: NestedTypes
    outputs: NestedTypes
    pullback: Pullback

    def require_real(self) -> None:
        """As in PyTorch: a function of complex numbers has a Jacobian only if it is holomorphic."""
        if any(type.dtype.is_complex for type in (*self.inputs.shown, *self.outputs.shown)):
            raise no_complex("a Jacobian")

    def pushforward(self) -> LinearMap:
        """The pullback is linear, so its own pullback, at any cotangents, is the derivative itself."""
        zeros = [full(0, type.dtype, type.shape) for type in self.outputs.types]
        with differentiating(zeros) as steps, setting(transposing=True):
            gradients = self.pullback([zero.with_step(step) for zero, step in zip(zeros, steps)])
        return Pullback([unanchored(gradient).step for gradient in gradients], steps)


def linearize(name: str, func: Callable[[Any], Any], primals: Any, has_aux: bool) -> Linearized:
    leaves, structure = tree.flatten(primals)
    _require_floats(leaves, f"{name} differentiates with respect to")
    values, inputs = [any_state(leaf).read() for leaf in leaves], NestedTypes.of(leaves, structure)
    with differentiating(values) as steps:
        arguments = [_argument(any_state(leaf), step) for leaf, step in zip(leaves, steps)]
        del values  # or a write in `func` would keep a copy for them
        result = func(tree.unflatten(structure, arguments))
        if has_aux and not (isinstance(result, tuple) and len(result) == 2):
            raise ProgramError(f"with has_aux=True, a function under {name} must return (output, aux)")
        output, aux = result if has_aux else (result, None)
        leaves, structure = tree.flatten(output)
        _require_floats(leaves, f"a function under {name} must return")
        roots = [any_state(leaf).history() for leaf in leaves]
    outputs = NestedTypes.of(leaves, structure)
    output, aux = _without_private_history((output, aux))
    return Linearized(output, aux, inputs, outputs, Pullback(roots, steps))


def _require_floats(leaves: Sequence[Any], what: str) -> None:
    for leaf in leaves or [None]:
        if not isinstance(leaf, Tensor) or not leaf.dtype.part.is_floating_point:
            found = any_state(leaf).type if isinstance(leaf, Tensor) else type(leaf).__name__
            raise ProgramError(f"{what} floating-point tensors, and got {found}")


def _argument(given: State, step: Step) -> Tensor:
    """The same memory, as a leaf whose history is `step`."""
    state = State.over(given.variable.storage, given.layout, step).paired(given.is_complex)
    state.variable.is_leaf = True
    state.leaf = step if isinstance(step, Leaf) else None
    return tensor_of(state)


def _without_private_history(results: Any) -> Any:
    leaves, structure = tree.flatten(results)
    steps = {i: any_state(x).history() for i, x in enumerate(leaves) if isinstance(x, Tensor)}
    wanted = still_wanted(steps.values()) if context.recording else set()
    for i, step in steps.items():
        if step and step not in wanted:
            state = any_state(leaves[i])
            leaves[i] = tensor_of(State.over(state.variable.storage, state.layout).paired(state.is_complex))
    return tree.unflatten(structure, leaves)


def of_arguments(
    func: Callable[..., Any], args: Sequence[Any], keywords: dict[str, Any], argnums: Argnums
) -> tuple[Callable[[Any], Any], Any]:
    """`func` as a function of only the chosen arguments, and those: a tuple if `argnums` is one."""
    numbers = argnums if isinstance(argnums, tuple) else (argnums,)
    positions = [n % len(args) for n in numbers if isinstance(n, int) and -len(args) <= n < len(args)]
    if not numbers or len(set(positions)) != len(numbers):
        raise ProgramError(f"argnums must name distinct ones of {len(args)} arguments, and is {argnums!r}")

    def partial(chosen: Any) -> Any:
        replaced = dict(zip(positions, chosen if isinstance(argnums, tuple) else (chosen,)))
        return func(*(replaced.get(i, arg) for i, arg in enumerate(args)), **keywords)

    return partial, tuple(args[i] for i in positions) if isinstance(argnums, tuple) else args[positions[0]]


def grad_and_value(
    func: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """A function that returns the gradient of the scalar `func`, and what `func` returns."""

    @functools.wraps(func, updated=())
    def both(*args: Any, **keywords: Any) -> Any:
        call = linearize("grad", *of_arguments(func, args, keywords, argnums), has_aux)
        if not isinstance(call.output, Tensor) or call.output.ndim or call.output.is_complex():
            found = ", ".join(map(str, call.outputs.shown))
            raise ProgramError(
                f"a function under grad must return one scalar tensor, and returned {found}",
                help="reduce it with sum() or mean(), or use vjp or jacrev",
            )
        gradient = call.inputs.tensors(call.pullback([full(1, call.output.dtype)]))
        return gradient, (call.output, call.aux) if has_aux else call.output

    return both


def grad(func: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False) -> Callable[..., Any]:
    """A function that returns the gradient of the scalar `func`, and with `has_aux` its second result."""

    @functools.wraps(func, updated=())
    def gradient(*args: Any, **keywords: Any) -> Any:
        result, value = grad_and_value(func, argnums, has_aux)(*args, **keywords)
        return (result, value[1]) if has_aux else result

    return gradient


def vjp(func: Callable[..., Any], *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """Return `func(*primals)`, and a function from its cotangents to a tuple of the primals' gradients."""
    output, aux, inputs, outputs, pullback = linearize("vjp", lambda args: func(*args), primals, has_aux)

    def vjp_fn(cotangents: Any, retain_graph: bool = True, create_graph: bool | None = None) -> Any:
        with setting(recording=context.recording if create_graph is None else create_graph):
            return inputs.tensors(pullback(outputs.values(cotangents, "cotangent")))

    return (output, vjp_fn, aux) if has_aux else (output, vjp_fn)


def jvp(
    func: Callable[..., Any], primals: Any, tangents: Any, *, strict: bool = False, has_aux: bool = False
) -> tuple[Any, ...]:
    """Return `func(*primals)`, and its derivative along `tangents`.

    With `strict`, a result that does not depend on the primals is an error.
    """
    if not isinstance(primals, tuple):
        raise ProgramError(f"jvp takes its primals as a tuple, and got a {type(primals).__name__}")
    leaves, structure = tree.flatten(primals)
    _require_floats(leaves, "jvp differentiates with respect to")
    directions = NestedTypes.of(leaves, structure).values(tangents, "tangent")
    with setting(forward_mode=True):
        call = linearize("jvp", lambda args: func(*args), primals, has_aux)
    if strict and not call.pullback.reaches_every_root():
        raise ProgramError("a result does not depend on the primals, which jvp refuses with strict=True")
    derivative = call.outputs.tensors(call.pushforward()(directions))
    return (call.output, derivative, call.aux) if has_aux else (call.output, derivative)
