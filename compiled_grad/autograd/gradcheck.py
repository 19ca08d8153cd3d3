"""Compare gradients with finite differences."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..core.tensor import Tensor, any_state
from ..ir.alias import overlaps_itself
from ..ir.errors import ArgumentError, ProgramError
from ..ir.types import Array
from ..ops.creation import tensor
from ..ops.pairs import as_real
from .engine import grad


class GradcheckError(ProgramError):
    """A gradient differs from its finite difference."""


def _as_tuple(items: Any) -> tuple[Any, ...]:
    return tuple(items) if isinstance(items, tuple | list) else (items,)


def _differentiable(items: Any) -> list[Tensor]:
    return [x for x in _as_tuple(items) if isinstance(x, Tensor) and x.requires_grad]


def _flat(x: Tensor) -> Array:
    return np.array(as_real(x).tolist(), np.float64).ravel()


def _float_outputs(results: Any) -> list[Tensor]:
    tensors = (as_real(x) for x in _as_tuple(results) if isinstance(x, Tensor))
    return [x for x in tensors if x.dtype.is_floating_point]


def _numerical(evaluate: Callable[[], Array], x: Tensor, eps: float) -> Array:
    """The Jacobian, with a row for each element of `x`."""
    rows = []
    for position in np.ndindex(*x.shape):
        original = x[position].item()
        x.data[position] = original + eps
        above = evaluate()
        x.data[position] = original - eps
        rows.append((above - evaluate()) / (2 * eps))
        x.data[position] = original
    return np.array(rows)


def _analytical(outputs: list[Tensor], x: Tensor) -> Array:
    columns = []
    for output in outputs:
        for unit in np.eye(output.numel()):
            seed = tensor(unit.reshape(output.shape), output.dtype)
            found = (
                grad(output, x, seed, retain_graph=True, allow_unused=True)[0]
                if output.requires_grad
                else None
            )
            columns.append(np.zeros(as_real(x).numel()) if found is None else _flat(found))
    return np.array(columns).T


def gradcheck(
    func: Callable[..., Any],
    inputs: Any,
    *,
    eps: float = 1e-6,
    atol: float = 1e-5,
    rtol: float = 1e-3,
    raise_exception: bool = True,
) -> bool:
    """Whether the gradients of `func` at `inputs`, which should be float64, match central differences."""
    inputs = _as_tuple(inputs)
    if not _differentiable(inputs):
        raise ArgumentError("gradcheck needs at least one input that requires grad")
    if any(overlaps_itself(any_state(x).layout) for x in _differentiable(inputs)):
        raise ProgramError("gradcheck cannot vary one element of an expanded input alone", help="clone() it")
    outputs = _float_outputs(func(*inputs))
    # Outputs without history count only if all are: then the function has lost its gradient.
    kept = [i for i, x in enumerate(outputs) if x.requires_grad] or range(len(outputs))

    def evaluate() -> Array:
        results = _float_outputs(func(*inputs))
        return np.concatenate([np.zeros(0), *(_flat(results[i]) for i in kept)])

    for number, x in enumerate(_differentiable(inputs)):
        numerical = _numerical(evaluate, as_real(x), eps)
        analytical = _analytical([outputs[i] for i in kept], x)
        if numerical.size and not np.allclose(analytical, numerical, rtol, atol):
            if not raise_exception:
                return False
            raise GradcheckError(
                f"Jacobian mismatch for input {number}\nnumerical:\n{numerical}\nanalytical:\n{analytical}",
                help="" if x.dtype.part.name == "float64" else "finite differences need float64 inputs",
            )
    return True


def gradgradcheck(func: Callable[..., Any], inputs: Any, grad_outputs: Any = None, **tolerances: Any) -> bool:
    """`gradcheck` of the gradient."""
    inputs = _as_tuple(inputs)
    if grad_outputs is None:
        draw = np.random.default_rng(0).uniform
        grad_outputs = [
            tensor(draw(-1, 1, x.shape), x.dtype, requires_grad=True) for x in _differentiable(func(*inputs))
        ]

    def gradient(*args: Any) -> tuple[Any, ...]:
        given, seeds = args[: len(inputs)], args[len(inputs) :]
        return grad(
            _differentiable(func(*given)), _differentiable(given), seeds, create_graph=True, allow_unused=True
        )

    return gradcheck(gradient, (*inputs, *_as_tuple(grad_outputs)), **tolerances)
