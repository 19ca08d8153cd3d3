"""A NumPy array as an argument. The graph takes a tensor, but the function must find NumPy's meaning.

Each op is also done by NumPy on a copy, which tells whether it is allowed, and its result's shape and dtype.
A function that does to an array what only a tensor allows fails here, and is traced again with tensors.
"""

from __future__ import annotations

import operator
import re
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NoReturn

import numpy as np

from ..core import tree
from ..core.number import Number
from ..core.tensor import Tensor
from ..ir.context import here
from ..ir.errors import ProgramError
from ..ir.sizes import Symbolic, estimate
from ..ir.types import DType, dtype_of, int64
from ..ops.creation import tensor
from ..ops.exchange import truth_of
from ..ops.views import viewed

_HELP = "convert it with as_tensor() and use the tensor's ops, or do this outside"


class ArrayRefusal(ProgramError):
    """The error for what NumPy could do, and a graph cannot."""


def _reduction(name: str) -> Callable[..., Any]:
    def reduce(x: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, **options: Any) -> Any:
        spread = {"correction": options.pop("ddof", 0)} if name in ("std", "var") else {}
        if axis == ():  # To NumPy that is no axis, and to a tensor all of them.
            x, axis, keepdims = x[None], 0, False
        if axis is None and not keepdims:
            return getattr(x, name.removeprefix("a"))(**spread, **options)
        return getattr(x, name)(
            tuple(range(x.ndim)) if axis is None else axis, keepdim=keepdims, **spread, **options
        )

    return reduce


def _prod(x: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return x.prod().reshape((1,) * x.ndim * keepdims) if axis is None else x.prod(axis, keepdim=keepdims)


def _dot(x: Any, y: Any) -> Any:
    if not (0 < x.ndim < 3 and 0 < y.ndim < 3):
        raise NotImplementedError
    return x @ y.to(x.dtype)


def _transpose(x: Any, *axes: Any) -> Any:
    return x.permute(*axes) if axes not in ((), (None,)) else x.permute(*reversed(range(x.ndim)))


# These compute in the dtype of their result.
_WIDENING: dict[str, Callable[..., Any]] = {
    **{name: _reduction(name) for name in ("sum", "mean", "std", "var")},
    "prod": _prod,
    "cumsum": lambda x, axis=None: x.reshape(-1).cumsum(0) if axis is None else x.cumsum(axis),
    "clip": lambda x, min=None, max=None, out=None: x.clip(min, max),
    "astype": lambda x, dtype: x.clone(),
    "dot": _dot,
    "trace": lambda x: x.trace(),
}
_OTHERS: dict[str, Callable[..., Any]] = {
    **{name: _reduction(f"a{name}") for name in ("max", "min")},
    **{name: getattr(Tensor, name) for name in ("any", "all", "argmax", "argmin", "ravel", "swapaxes")},
    **{name: getattr(Tensor, name) for name in ("reshape", "squeeze", "diagonal", "item", "tolist")},
    **dict.fromkeys(("conj", "conjugate"), Tensor.conj),
    "copy": lambda x: x.contiguous().clone(),
    "flatten": lambda x: x.flatten().clone(),
    "fill": lambda x, value: x.__setitem__(..., value),
    "round": lambda x, decimals=0: x.round(decimals=decimals),
    "transpose": _transpose,
}


def _dtype(numpy: Any) -> DType:
    return int64 if numpy == np.uint64 else dtype_of(numpy)


def _example(item: Any) -> Any:
    """What NumPy gets in its place."""
    if type(item) is ArrayArgument:
        return item.example
    if isinstance(item, Tensor):
        return np.zeros(tuple(map(estimate, item.shape)), item.dtype.numpy)
    if type(item) is slice:
        return slice(*map(_example, (item.start, item.stop, item.step)))
    if type(item) is Number:
        return item.example()
    if isinstance(item, tuple | list):
        return tuple(map(_example, item)) if isinstance(item, tuple) else list(map(_example, item))
    return estimate(item) if issubclass(type(item), Symbolic) else item


def _tensors(nest: Any) -> Any:
    leaves, structure = tree.flatten(nest)
    return tree.unflatten(structure, (x.tensor if type(x) is ArrayArgument else x for x in leaves))


def _untranslated() -> NoReturn:
    raise NotImplementedError


def _require_same_axes(key: Any) -> None:
    """Where a slice parts a number from an array, only NumPy moves the array's axes to the front."""
    parts = _example(key) if isinstance(key, tuple) else ()
    kinds = "".join(":" if x is None or x is ... or type(x) is slice else "na"[np.ndim(x) > 0] for x in parts)
    if re.search("n.*:.*a|a.*:.*n", kinds):
        _untranslated()


def _indexed(x: Tensor, key: Any) -> tuple[Tensor, Any]:
    """A view and a key for the same elements. A tensor's slices only go forward, so the view may go back."""
    _require_same_axes(key)
    parts = list(key) if isinstance(key, tuple) else [key]
    examples = [np.asarray(part) for part in _example(parts)]
    widths = [e.ndim if e.dtype == bool else part is not None for part, e in zip(parts, examples)]
    for place, part in enumerate(parts):
        if type(part) is slice and (part.step or 1) < 0:
            is_late = any(other is ... for other in parts[:place])
            axis = x.ndim - sum(widths[place:]) if is_late else sum(widths[:place])
            size = x.shape[axis]
            x = viewed(x, operator.methodcaller("slice", axis, size - 1, size, -1))
            start, stop = (end if end is None else -1 - end for end in (part.start, part.stop))
            parts[place] = slice(start, stop, -part.step)
    return x, _tensors(tuple(parts))


def _operator(compute: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def apply(self: ArrayArgument, *others: Any) -> Any:
        if any(isinstance(other, Tensor) for other in others):
            return NotImplemented
        operands = (*others, self) if reflected else (self, *others)
        with np.errstate(all="ignore"):
            example = compute(*map(_example, operands))
        is_narrower = example.dtype == bool or compute is operator.abs
        common = np.result_type(*map(_example, operands)) if is_narrower else example.dtype
        if example.dtype == bool and common.kind in "iu":
            common = np.dtype(np.int64)  # NumPy compares with an integer that the array cannot hold

        def translated() -> Any:
            given = (tensor(x) if type(x) in (np.ndarray, list) else x for x in _tensors(operands))
            return compute(*(x.to(_dtype(common)) if isinstance(x, Tensor) else x for x in given))

        return self._result(compute.__name__, example, translated)

    return apply


def _in_place(name: str) -> Callable[..., Any]:
    def apply(self: ArrayArgument, other: Any) -> Any:
        if not isinstance(self.example, np.ndarray):  # one of NumPy's scalars
            return NotImplemented
        with np.errstate(all="ignore"):
            getattr(operator, f"__i{name}__")(self.example.copy(), _example(other))
        self.tensor.copy_(_tensors(getattr(operator, f"__{name}__")(self, other)))
        return self

    return apply


class ArrayArgument:
    """The proxy of an array argument: a tensor that behaves as an array does, or refuses."""

    __slots__ = ("example", "refusals", "tensor")
    __class__ = np.ndarray  # type: ignore[assignment]
    __hash__ = None  # type: ignore[assignment]
    __array_priority__ = 500  # above NumPy's, and below a tensor's

    def __init__(self, tensor: Any, example: Any, refusals: list[ArrayRefusal]) -> None:
        """`refusals` gets what has no translation. Those count only if the function ends without an error."""
        self.tensor, self.example, self.refusals = tensor, example, refusals

    def __traced__(self) -> Tensor:
        return self.tensor  # type: ignore[no-any-return]

    def _result(self, name: str, example: Any, translated: Callable[[], Any]) -> Any:
        """`example` is NumPy's result. Without a translation, the trace goes on with that, to no end."""
        try:
            result = translated()
        except Exception as error:
            cause = f": {error.message}" if isinstance(error, ProgramError) else ""
            message = f"this argument is a NumPy array, whose `{name}` cannot be compiled{cause}"
            self.refusals.append(ArrayRefusal(message, (here(), ""), help=_HELP))
            result = tensor(example) if isinstance(example, np.ndarray | np.generic) else example
        if not isinstance(result, Tensor):
            return result
        dtype = _dtype(example.dtype)
        return ArrayArgument(result if result.dtype is dtype else result.to(dtype), example, self.refusals)

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(self.tensor.shape)

    @property
    def size(self) -> Any:
        return self.tensor.numel()

    @property
    def T(self) -> Any:
        return self.transpose()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        member = getattr(self.example, name)
        if name in ("dtype", "device", "ndim", "itemsize"):
            return member
        if name in ("real", "imag"):
            return self._result(name, member, lambda: getattr(self.tensor, name))
        return partial(self._call, name) if callable(member) else self._result(name, member, _untranslated)

    def _call(self, name: str, *args: Any, **keywords: Any) -> Any:
        options = {key: value for key, value in keywords.items() if value is not None}
        with np.errstate(all="ignore"):
            example = getattr(self.example, name)(
                *_example(args), **{k: _example(x) for k, x in options.items()}
            )

        def translated() -> Any:
            x, wide = self.tensor, _dtype(example.dtype) if name in _WIDENING else None
            wide = wide.to_complex() if wide and x.is_complex() and name in ("std", "var") else wide
            x = x.to(wide) if wide not in (None, x.dtype) else x
            return (_WIDENING | _OTHERS)[name](x, *_tensors(args), **_tensors(options))

        return self._result(name, example, translated)

    def __getitem__(self, key: Any) -> Any:
        example = self.example[_example(key)]

        def translated() -> Any:
            view, index = _indexed(self.tensor, key)
            result = view[index]
            return result if isinstance(example, np.ndarray) else result.clone()

        return self._result("indexing", example, translated)

    def __setitem__(self, key: Any, value: Any) -> None:
        def translated() -> None:
            view, index = _indexed(self.tensor, key)
            view[index] = _tensors(value)

        self._result("indexing", None, translated)

    def __len__(self) -> int:
        return len(self.tensor)

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __bool__(self) -> bool:
        return truth_of(self.tensor, sys._getframe(1))

    def _needs_value(self, *args: Any, **keywords: Any) -> NoReturn:
        raise ArrayRefusal(
            "this line needs the values of an array argument, and a trace has none", help=_HELP
        )

    __array__ = __float__ = __int__ = __index__ = __repr__ = _needs_value


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor"):
    setattr(ArrayArgument, f"__{_name}__", _operator(getattr(operator, f"__{_name}__")))
    setattr(ArrayArgument, f"__r{_name}__", _operator(getattr(operator, f"__{_name}__"), reflected=True))
    setattr(ArrayArgument, f"__i{_name}__", _in_place(_name))
for _name in ("lt", "le", "gt", "ge", "eq", "ne", "neg", "pos", "abs", "invert", "lshift", "rshift"):
    setattr(ArrayArgument, f"__{_name}__", _operator(getattr(operator, f"__{_name}__")))
