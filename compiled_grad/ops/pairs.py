"""Between complex tensors and real ones. In memory, and in a graph, a complex number is a pair of floats."""

from typing import Any

from ..core.conjugates import is_unresolved, stand_in_for_view
from ..core.tensor import Tensor, any_state, paired, read, tensor_of, wrap
from ..ir.eager.value import Value
from ..ir.errors import ProgramError
from ..ir.layout import contiguous, inverse_order
from ..ir.types import DType, broadcast_shapes, float32, float64
from .gate import involves_complex, on_reals, takes_complex
from .joining import concatenate
from .masked import Masked
from .pointwise import result_order
from .promotion import value_of
from .registry import function, op


def _require_complex(input: Tensor, name: str) -> None:
    if not input.dtype.is_complex:
        raise ProgramError(f"{name} needs complex numbers, and got {input.dtype.name}")


@takes_complex
@function()
def view_as_real(input: Tensor) -> Tensor:
    """A view of complex numbers as floats, with a last dimension for the real and the imaginary part."""
    _require_complex(input, "view_as_real")
    if isinstance(input, Masked):
        return input.like(view_as_real(input.whole))
    return tensor_of(any_state(input).view(lambda same: same).paired(False))


@function()
def view_as_complex(input: Tensor) -> Tensor:
    """A view of floats as complex numbers, whose two parts the last dimension holds."""
    if isinstance(input, Masked) and input.trailing:
        return input.like(view_as_complex(input.whole))
    state = any_state(input)
    if input.shape[-1:] != (2,) or input.dtype not in (float32, float64):
        raise ProgramError(f"view_as_complex needs float32 or float64 pairs, and got {state.type}")
    *outer, (_, inner) = state.layout.axes
    if input.numel() != 0 and (inner != 1 or any(isinstance(x, int) and x % 2 for _, x in outer)):
        raise ProgramError(
            f"view_as_complex needs even strides and then 1, and got {state.layout.strides}",
            help="call contiguous() first",
        )
    return tensor_of(state.view(lambda same: same).paired())


def as_real(input: Tensor) -> Tensor:
    """The pairs of a complex tensor, and any other as it is."""
    return view_as_real(input) if input.dtype.is_complex else input


def _part(input: Tensor, which: int) -> Tensor:
    if isinstance(input, Masked):
        return input.like(_part(input.whole, which))
    return tensor_of(any_state(input).view(lambda x: x.select(len(x.shape) - 1, which)).paired(False))


@takes_complex
@op()
def real(input: Tensor) -> Tensor:
    """A view of the real parts. Of a real tensor, that is itself."""
    return _part(input, 0) if input.dtype.is_complex else input


@takes_complex
@op()
def imag(input: Tensor) -> Tensor:
    """A view of the imaginary parts."""
    _require_complex(input, "imag")
    return _part(input, 1)


for _view in map(on_reals, (real, imag)):
    setattr(Tensor, _view.__name__, property(_view, lambda x, new, view=_view: view(x).__setitem__(..., new)))  # type: ignore[misc]


def pair_up(real: Value, imag: Value) -> Value:
    shape = broadcast_shapes(real.shape, imag.shape)
    column = contiguous(shape).splice(len(shape), 0, (1,), (1,))
    return concatenate([x.expand(shape).view(column) for x in (real, imag)], len(shape))


def joined(real: Tensor, imag: Tensor, *like: Tensor) -> Tensor:
    """The complex tensor of these parts. It lies in memory as would a result of `like`, or else of them."""
    x, y = read(real), read(imag)
    x.dtype.to_complex()  # refuses a half type
    shape = broadcast_shapes(x.shape, y.shape)
    order = (*(result_order(shape, like or (real, imag)) or range(len(shape))), len(shape))
    pairs = pair_up(*(part.expand(shape).permute(order[:-1]) for part in (x, y)))
    return paired(wrap(pairs.permute(inverse_order(order)), order))


def stored_value(operand: Any, dtype: DType) -> Value:
    """Like `value_of`, but for a complex dtype it gives the pairs."""
    if not dtype.is_complex:
        return value_of(operand, dtype)
    if not isinstance(operand, Tensor):
        x, y = (operand.real, operand.imag) if involves_complex([operand]) else (operand, 0)
        return pair_up(value_of(x, dtype.part), value_of(y, dtype.part))
    if operand.dtype.is_complex:
        return any_state(operand).read().cast(dtype.part)
    return pair_up(value_of(operand, dtype.part), value_of(0, dtype.part))


def _require_parts(name: str, first: Tensor, second: Tensor) -> None:
    if first.dtype is not second.dtype or first.dtype not in (float32, float64):
        found = f"{first.dtype.name} and {second.dtype.name}"
        raise ProgramError(f"{name} needs two tensors of float32 or two of float64, and got {found}")


@function()
def complex(real: Tensor, imag: Tensor) -> Tensor:
    """The complex numbers with these real and imaginary parts."""
    _require_parts("complex", real, imag)
    return joined(real, imag)


@function()
def polar(abs: Tensor, angle: Tensor) -> Tensor:
    """The complex numbers with these magnitudes and angles."""
    _require_parts("polar", abs, angle)
    return joined(abs * angle.cos(), abs * angle.sin())


@takes_complex
@op(inplace=True)
def conj_physical(input: Tensor) -> Tensor:
    """The conjugates, as a copy. Of a real tensor, that is itself."""
    if isinstance(input, Masked):
        return input.like(conj_physical(input.whole))
    return joined(input.real, -input.imag) if input.dtype.is_complex else input


@takes_complex
@op()
def conj(input: Tensor) -> Tensor:
    """The conjugates. Where a write would show that they are no view, the program is refused."""
    result = conj_physical(input)
    if result is not input and not isinstance(input, Masked):
        stand_in_for_view(any_state(result), any_state(input))
    return result


@takes_complex
@op()
def resolve_conj(input: Tensor) -> Tensor:
    """A copy of what `conj` gave, which may be written. Any other tensor is returned as it is."""
    return input.clone() if not isinstance(input, Masked) and is_unresolved(any_state(input)) else input


@takes_complex
@op()
def resolve_neg(input: Tensor) -> Tensor:
    """The tensor itself: no negation is ever left for later."""
    return input


@takes_complex
@op("is_neg")
def is_conj(input: Tensor) -> bool:
    """False: no conjugate or negation is ever left for later."""
    return False
