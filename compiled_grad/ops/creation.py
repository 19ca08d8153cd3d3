"""New tensors, from data or from a shape."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..core.devices import check_device
from ..core.dimensions import refuse
from ..core.number import Number
from ..core.tensor import Size, Tensor, any_state, paired, state_of, wrap
from ..ir.eager.trail import Kind, note
from ..ir.eager.value import Value
from ..ir.errors import ArgumentError, ArgumentTypeError, ProgramError, UnsupportedError
from ..ir.primitives.elementwise import eq, maximum, power, trunc, where
from ..ir.primitives.memory import constant, iota
from ..ir.sizes import Symbolic
from ..ir.types import DType, dtype_of, float64, int64, pairs_of
from . import formats
from .arguments import extent, integers, shape_of
from .convert import to
from .exchange import foreign_array, from_numpy, is_foreign, is_traced_array
from .gate import involves_complex
from .joining import stack
from .promotion import (
    as_dtype,
    default,
    element_of,
    number_dtype,
    require_range,
    result_type,
    value_of,
    working,
)
from .registry import function, method

_FINEST_STEP = 1 << 10  # fractions of 1, in a range with a dynamic end


def new(
    value: Value,
    order: Any = None,
    *,
    requires_grad: bool = False,
    device: Any = None,
    pin_memory: bool = False,
    layout: formats.layout | None = None,
    memory_format: formats.memory_format | None = None,
) -> Tensor:
    """The keywords that every function here takes."""
    place = check_device(device)
    if layout not in (None, formats.layout.strided):
        raise UnsupportedError(f"this makes only strided tensors, not {layout!r}", help="use to_sparse()")
    if memory_format not in (None, formats.PRESERVE):
        order = formats.order_for(memory_format, value.layout)
    value = value.with_step(None)
    value.trail = note(Kind.MADE, "made here, without requires_grad")
    result = wrap(value, order, place)
    return result.requires_grad_() if requires_grad else result


def _holds_tensors(data: Any) -> bool:
    if isinstance(data, list | tuple):
        return any(_holds_tensors(item) for item in data if type(item) not in (int, float))
    return isinstance(data, Tensor | Number | Symbolic) or is_foreign(data) or is_traced_array(data)


@function()
def tensor(data: Any, dtype: DType | None = None, **options: Any) -> Tensor:
    """A copy of a number, nested lists, an array or a tensor, without history."""
    dtype, data = as_dtype(dtype), from_numpy(data) if is_traced_array(data) else data
    if isinstance(data, Tensor | Number | Symbolic) and involves_complex((data, dtype)):
        state = any_state(to(as_tensor(data), dtype=dtype))
        return paired(new(state.read(), **options), state.is_complex)
    if isinstance(data, Tensor | Number | Symbolic):
        if type(data) is Number and data.numpy_type:
            dtype = dtype or dtype_of(np.dtype(data.numpy_type))
        copy = new(value_of(data, dtype or result_type(data)), **options)
        if isinstance(data, Tensor) and data.requires_grad and not copy.requires_grad:
            detached = state_of(data).detached("`tensor` copies no history")
            state_of(copy).variable.trail = detached.variable.trail
        return copy
    if is_foreign(data):
        data = foreign_array(data)
    if _holds_tensors(data):
        parts = [item if isinstance(item, Tensor) else tensor(item, dtype) for item in data]
        return tensor(stack(parts), dtype, **options)
    try:
        array = np.asarray(data)
    except ValueError:
        raise ArgumentError("a tensor cannot be made of lists whose lengths differ") from None
    if array.dtype.kind in "OSU":
        raise ArgumentTypeError(
            f"a tensor is made of numbers, and this {type(data).__name__} holds something else"
        )
    if dtype is None:
        dtype = dtype_of(array.dtype.newbyteorder("="))
        if dtype.part is float64 and not _holds_doubles(data):
            dtype = working(default.dtype).to_complex() if dtype.is_complex else default.dtype
    if dtype.is_complex:
        return paired(tensor(pairs_of(array.astype(dtype.numpy)), **options))
    if array.dtype.kind == "c":
        raise ArgumentTypeError(f"complex numbers do not fit {dtype.name}", help="take their real part")
    if array.size and array.dtype.kind in "if" and not (dtype.is_floating_point or hasattr(data, "dtype")):
        require_range(array.min(), array.max(), dtype)
    with np.errstate(all="ignore"):
        array = np.array(array, dtype.numpy, order="C")
    is_number = array.ndim == 0 and not dtype.is_half
    return new(value_of(array.item(), dtype) if is_number else constant(value=array), **options)


def _holds_doubles(data: Any) -> bool:
    """Python's floats do not count: they take the default dtype."""
    if isinstance(data, list | tuple):
        return any(_holds_doubles(item) for item in data if type(item) is not float)
    return getattr(data, "dtype", None) in (np.float64, np.complex128)


@function("asarray")
def as_tensor(data: Any, dtype: DType | None = None, device: Any = None) -> Tensor:
    """Like `tensor`, but a tensor or an array of the right dtype is not copied."""
    if isinstance(data, np.ndarray) or is_foreign(data):
        data = from_numpy(foreign_array(data) if is_foreign(data) else data)
    return to(data, device, dtype=dtype) if isinstance(data, Tensor) else tensor(data, dtype, device=device)


def legacy_tensor(*data_or_size: Any, dtype: DType | None = None) -> Tensor:
    """`Tensor(2, 3)` takes a shape, and `Tensor([2, 3])` data."""
    data, *others = data_or_size or (0,)
    if others or isinstance(data, int | np.integer | Symbolic | Size):
        return zeros(data, *others, dtype=dtype)
    return tensor(data, dtype or default.dtype)


@method()
def __init__(self: Tensor, *data_or_size: Any) -> None:
    """`Tensor(2, 3)` takes a shape, and `Tensor([2, 3])` data."""
    self._state = legacy_tensor(*data_or_size)._state


def with_like(make: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Register `make`, which takes a shape first, together with `make_like`."""

    def like(input: Tensor, *args: Any, dtype: DType | None = None, **options: Any) -> Tensor:
        order, options["device"] = any_state(input).elements.order, options.get("device") or input.device
        return make(input.shape, *args, dtype=dtype or input.dtype, order=order, **options)

    make = function()(make)
    like.__name__ = f"{make.__name__}_like"
    like.__doc__ = f"`{make.__name__}`, with the shape, dtype, device and memory order of `input`."
    function()(like)
    return make


def _with_new(make: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def new_one(self: Tensor, *args: Any, dtype: DType | None = None, **options: Any) -> Tensor:
        options["device"] = options.get("device") or self.device
        return make(*args, dtype=dtype or self.dtype, **options)

    new_one.__name__ = f"new_{make.__name__}"
    new_one.__doc__ = f"`{make.__name__}`, with this tensor's dtype and device."
    method()(new_one)
    return make


_with_new(tensor)


@_with_new
@with_like
def full(size: Any, fill_value: Any, *, dtype: DType | None = None, **options: Any) -> Tensor:
    """A tensor with `fill_value` throughout."""
    return new(element_of(fill_value, dtype or result_type(fill_value)).expand(shape_of([size])), **options)


def _filled(name: str, fill_value: int) -> Callable[..., Tensor]:
    def make(*sizes: Any, size: Any = None, dtype: DType | None = None, **options: Any) -> Tensor:
        return full(integers(sizes or [size]), fill_value, dtype=as_dtype(dtype) or default.dtype, **options)

    make.__name__, make.__doc__ = name, f"A tensor of the given sizes, with {fill_value} throughout."
    return _with_new(with_like(make))


zeros, ones = _filled("zeros", 0), _filled("ones", 1)
empty = _filled("empty", 0)  # zeros too, so that no result depends on what the memory held


@function()
def arange(
    start: Any = 0, end: Any = None, step: Any = 1, *, dtype: DType | None = None, **options: Any
) -> Tensor:
    """The numbers from `start` up to but not including `end`, `step` apart."""
    given = (0, start, step) if end is None else (start, end, step)
    numbers = [x.item() if isinstance(x, Tensor) else x for x in given]
    whole = dtype is int64 or not any(number_dtype(x).is_floating_point for x in numbers)
    if whole:
        start, end, step = (x if isinstance(x, Symbolic) else int(x) for x in numbers)
    else:
        start, end, step = (x if isinstance(x, Symbolic) else float(x) for x in numbers)
    is_dynamic = any(isinstance(x, Symbolic) for x in numbers)
    low, high, stride = _as_integers(start, end, step) if is_dynamic else (start, end, step)
    if stride == 0 or (high - low) * stride < 0 or not (whole or is_dynamic or math.isfinite(high - low)):
        raise ProgramError(f"arange cannot go from {start} to {end} in steps of {step}")
    count = extent(-((low - high) // stride)) if whole or is_dynamic else math.ceil((high - low) / stride)
    if dtype and not dtype.is_floating_point:
        whole, start, step = True, *(x if isinstance(x, Symbolic) else int(x) for x in (start, step))
    values = iota(size=count).cast(int64 if whole else float64)
    values = values if (start, step) == (0, 1) else values * step + start
    return new(values.cast(dtype or (int64 if whole else default.dtype)), **options)


def _as_integers(*numbers: Any) -> list[Any]:
    """Sizes and floats in one unit. With fractions such as 0.1, a count would depend on how they round."""
    unit = max(1 if isinstance(x, Symbolic) else x.as_integer_ratio()[1] for x in numbers)
    if unit > _FINEST_STEP:
        refuse(f"how many steps of {numbers[2]} there are from {numbers[0]} to {numbers[1]}")
    return [x * unit if isinstance(x, Symbolic) else int(x * unit) for x in numbers]


def _evenly_spaced(start: Any, end: Any, steps: int, dtype: DType) -> Value:
    """In float64 and from both ends, so that the last value is exact too."""
    first, last = (value_of(x, float64) for x in (start, end))
    if first.shape or last.shape:
        raise ProgramError(
            f"the ends must be numbers or 0-d tensors, and have shapes {first.shape} and {last.shape}"
        )
    if not dtype.is_floating_point:
        first, last = trunc(first), trunc(last)
    (steps,) = shape_of([steps])
    index, step = iota(size=steps).cast(float64), (last - first) / maximum(value_of(steps - 1, float64), 1)
    return where(
        index < maximum(value_of(steps // 2, float64), 1),
        first + step * index,
        last - step * (steps - 1 - index),
    )


@function()
def linspace(start: Any, end: Any, steps: int, *, dtype: DType | None = None, **options: Any) -> Tensor:
    """`steps` evenly spaced numbers from `start` to `end`, both included."""
    dtype = dtype or default.dtype
    return new(_evenly_spaced(start, end, steps, dtype).cast(dtype), **options)


@function()
def logspace(
    start: Any, end: Any, steps: int, base: float = 10.0, *, dtype: DType | None = None, **options: Any
) -> Tensor:
    """`base` to the power of each number of a `linspace`."""
    dtype = dtype or default.dtype
    return new(
        power(value_of(base, float64), _evenly_spaced(start, end, steps, dtype)).cast(dtype), **options
    )


@function()
def scalar_tensor(s: Any, *, dtype: DType | None = None, **options: Any) -> Tensor:
    """A tensor with no dimensions, which holds one number."""
    return full((), s, dtype=dtype or default.dtype, **options)


def identity(rows: int, columns: int, dtype: DType) -> Value:
    return eq(iota(size=rows).reshape((rows, 1)), iota(size=columns)).cast(dtype)


@function()
def eye(n: int, m: int | None = None, *, dtype: DType | None = None, **options: Any) -> Tensor:
    """A matrix with ones on its diagonal, and zeros elsewhere."""
    rows, columns = shape_of([n, n if m is None else m])
    return new(identity(rows, columns, dtype or default.dtype), **options)


@function()
def get_default_dtype() -> DType:
    """The dtype that Python's floats take: at first, float32."""
    return default.dtype


@function()
def set_default_dtype(dtype: DType) -> None:
    """Choose the dtype of Python's floats, and of new tensors and parameters."""
    if not dtype.is_floating_point:
        raise ArgumentTypeError(f"the default dtype must be floating-point, not {dtype.name}")
    default.dtype = dtype
