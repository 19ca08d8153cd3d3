"""Element types, and the type of a node."""

from __future__ import annotations

import builtins
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import ml_dtypes
import numpy as np
import numpy.typing as npt

from .context import QUIET
from .errors import ProgramError, UnsupportedError
from .sizes import Shape, Size, product

Array: TypeAlias = npt.NDArray[Any]
Scalar: TypeAlias = bool | int | float

MAX_RANK = 64  # NumPy's
DTYPES: dict[str, DType] = {}  # those of a graph, where a complex number is a pair of floats
TENSOR_DTYPES: dict[str, DType] = {}


class DType:
    """The type of a tensor's elements."""

    def __init__(self, name: str, numpy: npt.DTypeLike, part: DType | None = None) -> None:
        self.name, self.numpy = name, np.dtype(numpy)
        self.is_complex, self.part = part is not None, part or self
        self.itemsize = self.numpy.itemsize
        self.is_floating_point = "float" in name
        self.is_signed = name not in ("bool", "uint8")
        self.is_half = self.is_floating_point and self.itemsize == 2
        TENSOR_DTYPES[name] = self
        if not part:
            DTYPES[name] = self

    def to_real(self) -> DType:
        """The dtype of the real part."""
        return self.part

    def to_complex(self) -> DType:
        """The complex dtype whose parts are of this one."""
        if self.part not in _COMPLEX:
            raise UnsupportedError(f"there are no complex numbers of {self.name}", help="use .float()")
        return _COMPLEX[self.part]

    def __repr__(self) -> str:
        return f"compiled_grad.{self.name}"

    def __reduce__(self) -> tuple[Any, ...]:
        return dtype_of, (self.numpy,)


bool_ = DType("bool", builtins.bool)
uint8, int8, int16, int32, int64 = (DType(n, n) for n in ("uint8", "int8", "int16", "int32", "int64"))
float16, float32, float64 = (DType(n, n) for n in ("float16", "float32", "float64"))
bfloat16 = DType("bfloat16", ml_dtypes.bfloat16)
complex64, complex128 = DType("complex64", "complex64", float32), DType("complex128", "complex128", float64)
_COMPLEX = {float32: complex64, float64: complex128}
_BY_NUMPY = {dtype.numpy: dtype for dtype in TENSOR_DTYPES.values()}


def dtype_of(numpy: np.dtype[Any]) -> DType:
    if numpy not in _BY_NUMPY:
        known = ", ".join(TENSOR_DTYPES)
        raise UnsupportedError(f"there are no tensors of {numpy}", help=f"use one of {known}")
    return _BY_NUMPY[numpy]


def no_complex(name: str = "this") -> UnsupportedError:
    return UnsupportedError(
        f"{name} does not take complex numbers", help="apply it to .real, .imag, abs() or view_as_real()"
    )


def require_real(dtype: DType) -> DType:
    if dtype.is_complex:
        raise no_complex()
    return dtype


def pairs_of(numbers: Array) -> Array:
    """A complex array's memory, with a last axis for the real and the imaginary part."""
    return numbers[..., None].view(numbers.real.dtype)


def complex_of(pairs: Array) -> Array:
    """The inverse of `pairs_of`. It copies only if the parts of a number are not neighbours."""
    pairs = pairs if pairs.strides[-1] == pairs.itemsize else pairs.copy()
    return pairs.view(dtype_of(pairs.dtype).to_complex().numpy)[..., 0]


@cache
def limits_of(dtype: DType) -> tuple[Scalar, Scalar]:
    """The least and the greatest value."""
    if dtype.is_floating_point:
        return -np.inf, np.inf
    return (False, True) if dtype is bool_ else (np.iinfo(dtype.name).min, np.iinfo(dtype.name).max)


def as_element(value: Scalar, dtype: DType) -> Scalar:
    """`value` as an element of this type would hold it. Like a cast, it reaches a half through float32."""
    quietly = QUIET.copy().run
    number = quietly(np.asarray, value, np.float32 if dtype.is_half else None)
    element: Array = quietly(number.astype, require_real(dtype).numpy)
    return float(element) if dtype.is_floating_point else element.item()


class Type(NamedTuple):
    """A tensor's shape and dtype."""

    shape: Shape
    dtype: DType

    @property
    def size(self) -> Size:
        return product(self.shape)

    @property
    def nbytes(self) -> Size:
        return self.size * self.dtype.itemsize

    @property
    def stored(self) -> Type:
        """What a graph has for a tensor of this type."""
        return Type((*self.shape, 2), self.dtype.part) if self.dtype.is_complex else self

    @property
    def paired(self) -> Type:
        """The inverse of `stored`: the type of the complex tensor whose pairs are of this type."""
        return Type(self.shape[:-1], self.dtype.to_complex())

    @property
    def results(self) -> tuple[Type, ...]:
        """See `Several`."""
        return ()

    def __str__(self) -> str:
        return f"{self.dtype.name}[{', '.join(map(str, self.shape))}]"


NOTHING = Type((0,), bool_)  # the type of a node that is there for its effect


class Several(Type):
    """The type of a node with several results. It has no elements: `result` takes each tensor from it."""

    results: tuple[Type, ...] = ()

    @classmethod
    def of(cls, *results: Type) -> Several:
        type = cls(*NOTHING)
        type.results = results
        return type

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Several) and self.results == other.results

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.results)

    def __str__(self) -> str:
        return f"({', '.join(map(str, self.results))})"


def too_many_axes(shape: Shape) -> ProgramError:
    return ProgramError(f"a tensor has at most {MAX_RANK} axes, and this one has {len(shape)}")


def broadcast_shapes(*shapes: Shape) -> Shape:
    if shapes and shapes.count(shapes[0]) == len(shapes):
        return tuple(shapes[0])
    result: list[Size] = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = size
            elif size not in (1, result[axis]):
                listed = " and ".join(str(tuple(shape)) for shape in shapes)
                raise ProgramError(
                    f"shapes {listed} do not broadcast: {result[axis]} meets {size} at dimension {axis}"
                )
    return tuple(result)
