"""Derivatives of a function at given inputs, as in `torch.autograd.functional`.

Inputs and outputs are tensors or tuples of them. A result has history only with `create_graph`. With
`strict`, a derivative that is zero because nothing connects its two ends is an error.
"""

from collections.abc import Callable, Sequence
from typing import Any

from ..core import tree
from ..core.tensor import Tensor, any_state, read, wrap
from ..func import grad, jacfwd, jacrev
from ..func.derivatives import Linearized, NestedTypes, linearize
from ..ir.context import context, setting
from ..ir.eager.value import Value, full
from ..ir.errors import ArgumentError, ArgumentTypeError, ProgramError
from ..ir.primitives.elementwise import eq
from ..ir.primitives.memory import iota
from ..ops.joining import stack
from ..passes.autodiff.backward import upstream

__all__ = ["hessian", "hvp", "jacobian", "jvp", "vhp", "vjp"]
Function = Callable[..., Any]


def vjp(
    func: Function, inputs: Any, v: Any = None, create_graph: bool = False, strict: bool = False
) -> tuple[Any, Any]:
    """Return `func(*inputs)`, and the product of `v` and its Jacobian."""
    return _product(_Call(func, inputs, create_graph, strict), v, forward=False)


def jvp(
    func: Function, inputs: Any, v: Any = None, create_graph: bool = False, strict: bool = False
) -> tuple[Any, Any]:
    """Return `func(*inputs)`, and the product of its Jacobian and `v`."""
    return _product(_Call(func, inputs, create_graph, strict), v, forward=True)


def vhp(
    func: Function, inputs: Any, v: Any = None, create_graph: bool = False, strict: bool = False
) -> tuple[Any, Any]:
    """Return the scalar `func(*inputs)`, and the product of `v` and its Hessian."""
    return _product(_Call(func, inputs, create_graph, strict, twice=True), v, forward=False)


def hvp(
    func: Function, inputs: Any, v: Any = None, create_graph: bool = False, strict: bool = False
) -> tuple[Any, Any]:
    """Return the scalar `func(*inputs)`, and the product of its Hessian and `v`."""
    return _product(_Call(func, inputs, create_graph, strict, twice=True), v, forward=True)


def jacobian(
    func: Function,
    inputs: Any,
    create_graph: bool = False,
    strict: bool = False,
    vectorize: bool = False,
    strategy: str = "reverse-mode",
) -> Any:
    """The Jacobian of `func` at the inputs: with tuples, a block `[i][j]` for output `i` and input `j`."""
    return _jacobian(_Call(func, inputs, create_graph, strict), vectorize, strategy)


def hessian(
    func: Function,
    inputs: Any,
    create_graph: bool = False,
    strict: bool = False,
    vectorize: bool = False,
    outer_jacobian_strategy: str = "reverse-mode",
) -> Any:
    """The Hessian of the scalar `func` at the inputs: with a tuple, a block `[i][j]` for each two of them."""
    return _jacobian(
        _Call(func, inputs, create_graph, strict, twice=True), vectorize, outer_jacobian_strategy
    )


class _Call:
    """A function at its inputs. With `twice`, what is differentiated is its gradient."""

    def __init__(self, func: Function, inputs: Any, create_graph: bool, strict: bool, twice: bool = False):
        self._func, self._is_tuple = func, isinstance(inputs, tuple)
        self.create_graph, self.strict, self.twice = create_graph, strict, twice
        given = _tensors(inputs, "inputs")
        leaves = [x.detach().requires_grad_() if create_graph and not x.requires_grad else x for x in given]
        self.inputs = tuple(leaves) if self._is_tuple else leaves[0]

    def outputs(self, inputs: Any) -> tuple[Any, Any]:
        """What is differentiated, and what the function returned."""
        return grad(self._scalar, has_aux=True)(inputs) if self.twice else (self._returned(inputs),) * 2

    def _returned(self, inputs: Any) -> Any:
        outputs = self._func(*inputs) if self._is_tuple else self._func(inputs)
        _tensors(outputs, "function's outputs")
        return outputs

    def _scalar(self, inputs: Any) -> tuple[Tensor, Tensor]:
        output = self._returned(inputs)
        if not isinstance(output, Tensor) or output.numel() != 1:
            raise ProgramError("a Hessian needs a function that returns one tensor with one element")
        return output.reshape(()), output

    def linearized(self) -> Linearized:
        return linearize("autograd.functional", self.outputs, self.inputs, has_aux=True)

    def checked(self, results: Any, is_connected: Callable[[], bool]) -> Any:
        if self.strict and not is_connected():
            raise ProgramError("an output is independent of an input, which strict=True refuses")
        if self.strict and self.create_graph:
            sources = {any_state(x).read().step for x in _tensors(self.inputs, "inputs")}
            steps = (any_state(x).read().step for x in tree.flatten(results)[0])
            if any(sources.isdisjoint(upstream(filter(None, [step]))) for step in steps):
                raise ProgramError("a derivative is independent of the inputs, which strict=True refuses")
        return results


def _tensors(given: Any, name: str) -> tuple[Tensor, ...]:
    items = given if isinstance(given, tuple) else (given,)
    if not all(isinstance(x, Tensor) for x in items):
        raise ArgumentTypeError(f"the {name} must be a tensor or a tuple of tensors")
    return items


def _vector(v: Any, like: NestedTypes) -> list[Value]:
    if v is not None:
        given = _tensors(v, "vector")
        if len(given) != len(like.types):
            raise ProgramError(f"v must have {len(like.types)} tensors, and has {len(given)}")
        return like.values(tree.unflatten(like.structure, given), "vector")
    if [type.size for type in like.types] != [1]:
        raise ProgramError("v can be None only where it stands for one tensor with one element")
    return [full(1, type.dtype, type.shape) for type in like.types]


def _product(call: _Call, v: Any, forward: bool) -> tuple[Any, Any]:
    with setting(recording=call.create_graph):
        with setting(forward_mode=forward or context.forward_mode):
            at = call.linearized()
        if forward:
            product = at.outputs.tensors(at.pushforward()(_vector(v, at.inputs)))
        else:
            product = at.inputs.tensors(at.pullback(_vector(v, at.outputs)))

        def is_connected() -> bool:
            table = at.pullback.dependence()
            return all(map(any, [*table, *zip(*table)]))

        return at.aux, call.checked(product, is_connected)


def _jacobian(call: _Call, vectorize: bool, strategy: str) -> Any:
    if strategy not in ("forward-mode", "reverse-mode"):
        raise ArgumentError(f'the strategy must be "forward-mode" or "reverse-mode", not {strategy!r}')
    if vectorize and call.strict:
        raise ProgramError("strict=True needs vectorize=False")
    with setting(recording=call.create_graph):
        if not call.strict and (vectorize or context.graph or strategy == "forward-mode"):
            transform = jacfwd if strategy == "forward-mode" else jacrev
            return transform(lambda inputs: call.outputs(inputs)[0])(call.inputs)
        at = call.linearized()
        at.require_real()
        blocks = (at.inputs.tensors(_rows(at, output)) for output in range(len(at.outputs.types)))
        result = tree.unflatten(at.outputs.structure, blocks)
        return call.checked(result, lambda: all(map(all, at.pullback.dependence())))


def _rows(at: Linearized, output: int) -> Sequence[Value]:
    """One backward for each element, so that a Function's may look at its values."""
    (shape, dtype), size = at.outputs.types[output], int(at.outputs.types[output].size)
    units = (eq(iota(size=size), number).cast(dtype).reshape(shape) for number in range(size))
    rows = [
        at.pullback([unit if i == output else None for i in range(len(at.outputs.types))]) for unit in units
    ]
    blocks = [read(stack(list(map(wrap, column)))) for column in zip(*rows)]
    blocks = blocks or [full(0, type.dtype, shape + type.shape) for type in at.inputs.types]
    return [block.reshape(shape + type.shape) for block, type in zip(blocks, at.inputs.types)]
