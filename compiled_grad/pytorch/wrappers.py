"""Our tensors, sizes and run-time numbers, in classes that PyTorch accepts as its own."""

from __future__ import annotations

import math
import operator
import weakref
from collections.abc import Callable
from typing import Any, cast

import torch
from torch.utils._mode_utils import no_dispatch

from ..core.number import Number
from ..core.state import Region
from ..core.tensor import Size, Tensor, any_state
from ..ir.context import context
from ..ir.eager.variable import Variable
from ..ir.errors import UnsupportedError
from ..ir.layout import Layout
from ..ir.sizes import Symbolic
from ..ir.types import TENSOR_DTYPES, DType, bfloat16
from ..nn.parameter import Parameter
from ..ops.exchange import foreign_array, from_numpy
from ..ops.formats import layout, memory_format
from ..ops.masked import Masked

_TO_TORCH = {x: getattr(torch, x.name) for x in (*TENSOR_DTYPES.values(), *layout, *memory_format)}
_FROM_TORCH = {theirs: ours for ours, theirs in _TO_TORCH.items()}
_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)
_wrappers = weakref.WeakValueDictionary[int, "Wrapper"]()  # by the id of the tensor, so that `is` holds


class Wrapper(torch.Tensor):
    """Our tensor as one of PyTorch's, without memory or history. The `Interpreter` runs each op on it."""

    inner: Tensor
    known: Layout | None  # what PyTorch's C++ sees of it

    @classmethod
    def of(cls, tensor: Tensor) -> Wrapper:
        wrapper, known = _wrappers.get(id(tensor)), _static_layout(tensor)
        if wrapper is None or wrapper.known != known:
            shape, strides, offset = known or Layout((), ())
            new = cls._make_wrapper_subclass(cls, shape, strides, offset, dtype=_TO_TORCH[tensor.dtype])
            if wrapper is None:
                wrapper = _wrappers[id(tensor)] = new
            else:
                with torch._C.DisableTorchFunction():
                    wrapper.data = new
            wrapper.inner, wrapper.known, wrapper._is_param = tensor, known, isinstance(tensor, Parameter)
        return wrapper

    def __traced__(self) -> Tensor:
        return self.inner

    def __getattr__(self, name: str) -> Any:
        if name == "inner" or name not in vars(self.inner):
            raise AttributeError(f"'Tensor' object has no attribute {name!r}")
        return wrap(vars(self.inner)[name])

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Reached only outside our calls, as when PyTorch's own model finds one in a cache that we filled."""
        args, kwargs = torch.utils._pytree.tree_map_only(cls, lambda x: real(x.inner), (args, kwargs or {}))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return cls.__torch_function__(func, types, args, kwargs)


def _static_layout(tensor: Tensor) -> Layout | None:
    if isinstance(tensor, Masked):
        return None
    found = any_state(tensor).layout
    if tensor.dtype.is_complex:
        found = Layout(tuple(tensor.shape), tensor.stride(), cast(int, found.offset) // 2)
    return (
        found
        if all(type(x) is int and x >= 0 for x in (*found.shape, *found.strides, found.offset))
        else None
    )


def _delegating(name: str, compute: Callable[..., Any], is_reflected: bool = False) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        if any(isinstance(x, torch.Tensor) for x in operands):
            return NotImplemented
        return wrap(compute(*unwrap(operands[:: -1 if is_reflected else 1])))

    method.__name__ = name
    return method


class _Scalar:
    """Our run-time number in the class of PyTorch's symbolic ones. Python's operators go to ours."""

    def __init__(self, inner: Any) -> None:
        self.inner = inner

    def __traced__(self) -> Any:
        return self.inner

    def __deepcopy__(self, memo: Any) -> _Scalar:
        return self


_ARITHMETIC = "add", "sub", "mul", "truediv", "floordiv", "mod", "pow"
for _name in (*_ARITHMETIC, "lt", "le", "gt", "ge", "eq", "ne", "neg", "pos", "abs", "index"):
    setattr(_Scalar, f"__{_name}__", _delegating(_name, getattr(operator, _name)))
for _name in _ARITHMETIC:
    setattr(_Scalar, f"__r{_name}__", _delegating(_name, getattr(operator, _name), is_reflected=True))
for _compute in (bool, int, float, hash, repr, round, format, divmod, math.floor, math.ceil, math.trunc):
    setattr(_Scalar, f"__{_compute.__name__}__", _delegating(_compute.__name__, _compute))


class Integer(_Scalar, torch.SymInt):
    """A dynamic size, or a counter."""

    __class__ = int  # type: ignore[assignment]


class Float(_Scalar, torch.SymFloat):
    """A float that a compiled function reads at run time."""

    __class__ = float  # type: ignore[assignment]


def wrap_leaf(item: Any) -> Any:
    kind = type(item)
    if issubclass(kind, Tensor):
        return Wrapper.of(item)
    if kind is Number or issubclass(kind, Symbolic):
        return Float(item) if kind is Number and isinstance(item, float) else Integer(item)
    if kind is Size:
        return torch.Size(map(wrap_leaf, item))
    return _TO_TORCH[item] if kind in (DType, layout, memory_format) else item


def wrap(item: Any) -> Any:
    """An op's result."""
    return (
        _mapped(wrap, item) if isinstance(item, tuple | list) and type(item) is not Size else wrap_leaf(item)
    )


def unwrap_leaf(item: Any) -> Any:
    kind = type(item)
    if kind in (Wrapper, Integer, Float):
        return item.inner
    return Size(map(unwrap_leaf, item)) if kind is torch.Size else item


def unwrap(item: Any) -> Any:
    """An op's argument."""
    kind = type(item)
    if kind in _CONSTANTS:
        return our_constant(item)
    if kind is torch.Generator:
        raise UnsupportedError("PyTorch's generators cannot draw here", help="use a compiled_grad.Generator")
    if kind is slice:
        return slice(*map(unwrap, (item.start, item.stop, item.step)))
    if kind is not Wrapper and issubclass(kind, torch.Tensor):
        return borrowed(item)
    is_sequence = issubclass(kind, tuple | list) and kind is not torch.Size
    return _mapped(unwrap, item) if is_sequence else unwrap_leaf(item)


def _mapped(function: Callable[[Any], Any], items: Any) -> Any:
    return getattr(type(items), "_make", type(items))([function(item) for item in items])


def our_constant(item: Any) -> Any:
    if item not in _FROM_TORCH:
        raise UnsupportedError(f"this library has no {item}")
    return _FROM_TORCH[item]


def shared(tensor: Any) -> Tensor:
    """In the memory of PyTorch's tensor. While tracing, a constant."""
    our_constant(tensor.dtype), our_constant(tensor.layout)
    with torch._C.DisableTorchFunction(), no_dispatch():
        return from_numpy(foreign_array(tensor))


def borrowed(tensor: Any) -> Tensor:
    """For a tensor of PyTorch's own that the code found outside the model, as in a global variable."""
    with torch._C.DisableTorchFunction():
        if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
            raise UnsupportedError(
                "of torch.func, an imported model can use only vmap", help="use autograd.grad"
            )
        if tensor.requires_grad and context.recording:
            raise UnsupportedError(
                "a tensor of PyTorch's requires grad here, and is no part of the imported model",
                help="make it a parameter of the model, or detach() it",
            )
        result = shared(tensor)
    if context.trace:
        variable = any_state(result).variable
        variable.links = [_Constant()]
    return result


class _Constant:
    """A `Link` that refuses every write."""

    def other(self, variable: Variable) -> Variable:
        return variable

    def require_writable(self, variable: Variable, region: Region) -> None:
        pass

    def follow(self, written: Variable, region: Region) -> None:
        raise UnsupportedError(
            "this line writes to a tensor of PyTorch's outside the model; traced, it would do so only once",
            help="make it a buffer of the model",
        )


def real(tensor: Tensor) -> Any:
    """PyTorch's own tensor, with a copy of the values."""
    array = tensor.detach().clone().numpy(force=True)
    if tensor.dtype is bfloat16:  # which PyTorch does not take from NumPy
        return torch.from_numpy(array.view("int16")).view(torch.bfloat16)
    return torch.from_numpy(array)
