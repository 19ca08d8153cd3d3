"""The `dynamic` argument: which axes have names, and a call's tensors with those names for their sizes."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from .. import tree
from ..ir.errors import ArgumentError, ArgumentTypeError, ProgramError, RangeError
from ..ir.interpreter import specialize
from ..ir.layout import Layout, contiguous
from ..ir.sizes import Size, symbol
from ..ir.types import Type
from ..nn.module import Module
from ..state import State
from ..tensors import Tensor
from .arguments import Arguments
from .dimensions import Dimensions, Sizes
from .signature import signature

Axes = Mapping[str, Mapping[int, str]]  # by argument, then by axis, the name of the size
_EXAMPLE = 'write dynamic={"x": {0: "batch"}}'


class Form(NamedTuple):
    """A tensor as a trace sees it: a layout over an input of the graph."""

    buffer: Type
    layout: Layout

    @classmethod
    def spanning(cls, layout: Layout, type: Type) -> Form:
        """With a buffer that holds no more than the span of the elements."""
        low, high = layout.bounds if layout.size else (layout.offset, layout.offset - 1)
        shape = layout.shape if layout.is_contiguous else (high - low + 1,)
        return cls(Type(shape, type.dtype), layout.shift(-low))


class Symbols(NamedTuple):
    """What makes a trace dynamic."""

    dimensions: Dimensions
    forms: Mapping[State, Form]


class DynamicCall(NamedTuple):
    key: tuple[Any, ...]  # like that of the arguments, but the same for all sizes
    sizes: Sizes
    layouts: dict[State, Layout]

    def new_symbols(self) -> Symbols:
        dimensions = Dimensions(self.sizes)
        forms = {
            state: Form.spanning(specialize(layout, dimensions.symbols), state.type)
            for state, layout in self.layouts.items()
        }
        return Symbols(dimensions, forms)


def parameters_of(function: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(function.forward if isinstance(function, Module) else function)
    except ValueError:  # some built-in functions have none
        return inspect.signature(lambda *args: None)


class DynamicAxes:
    def __init__(self, function: Callable[..., Any], axes: Axes) -> None:
        if not isinstance(axes, Mapping) or not all(isinstance(named, Mapping) for named in axes.values()):
            raise ArgumentTypeError("`dynamic` maps arguments to the names of their axes", help=_EXAMPLE)
        parameters = parameters_of(function).parameters
        for argument, named in axes.items():
            if argument not in parameters and all(x.kind != x.VAR_KEYWORD for x in parameters.values()):
                raise ArgumentError(f"`dynamic` names `{argument}`, and the arguments are {list(parameters)}")
            for axis, name in named.items():
                if not (isinstance(axis, int) and isinstance(name, str) and name.isidentifier()):
                    raise ArgumentError(f"{axis!r}: {name!r} is not an axis and a name", help=_EXAMPLE)
        self.axes = {argument: dict(named) for argument, named in axes.items()}
        self._positional = [x.name for x in parameters.values() if x.kind <= x.VAR_POSITIONAL]
        self._rest = {x.kind: x.name for x in parameters.values()}.get(inspect.Parameter.VAR_POSITIONAL)

    def _owners(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> list[Any]:
        """For each leaf of the arguments, the parameter that it is a part of."""
        names = [*self._positional, *[self._rest] * len(args)]
        given = [*zip(names, args), *keywords.items()]
        return [name for name, value in given for _ in tree.flatten(value)[0]]

    def read(
        self, args: tuple[Any, ...], keywords: dict[str, Any], arguments: Arguments
    ) -> DynamicCall | None:
        """None if the call needs a trace for its own sizes: one is 0, or a layout has no general form."""
        sizes: dict[str, int] = {}
        origins: dict[str, str] = {}
        layouts: dict[State, Any] = {}
        key = list(arguments.key)
        first_leaf = len(key) - len(arguments.leaves)
        for position, (argument, leaf) in enumerate(zip(self._owners(args, keywords), arguments.leaves)):
            if not (self.axes.get(argument) and isinstance(leaf, Tensor)):
                continue
            state = leaf._state
            shape: list[Any] = list(state.layout.shape)
            for axis, name in self.axes[argument].items():
                if not -len(shape) <= axis < len(shape):
                    raise RangeError(f"`dynamic` names axis {axis} of `{argument}`, which is a {state.type}")
                size, origin = int(state.layout.shape[axis]), f"axis {axis} of `{argument}`"
                if sizes.setdefault(name, size) != size:
                    raise ProgramError(
                        f"`{name}` is {sizes[name]} in {origins[name]}, but {size} in {origin}"
                    )
                origins.setdefault(name, origin)
                shape[axis] = symbol(name)
            layouts[state], gaps = _general(state.layout._replace(offset=0), tuple(shape), position)
            sizes |= gaps
            hooks = state.leaf.hooks if state.leaf else None
            key[first_leaf + position] = (
                signature(state).over(layouts[state] or state.layout),
                len(hooks or ()),
            )
        general = layouts and all(layouts.values()) and all(sizes.values())
        return DynamicCall(tuple(key), sizes, layouts) if general else None


@lru_cache(maxsize=1 << 10)
def _general(layout: Layout, shape: tuple[Size, ...], number: int) -> tuple[Layout | None, dict[str, int]]:
    """The layout for any sizes. Where a slice skips the rest of a dynamic row, that gap is a symbol too."""
    if layout.is_contiguous:
        return contiguous(shape), {}
    strides, gaps = list(layout.strides), {}
    extent: Size = 1  # of the axes so far, from the innermost: in general, and in this call
    actual = 1
    for axis in sorted(range(len(shape)), key=lambda a: (int(layout.strides[a]), int(layout.shape[a]))):
        stride = int(layout.strides[axis])
        if shape[axis] == 1 or (stride == 0 and isinstance(shape[axis], int)):
            strides[axis] = extent if stride == actual else 0
            continue
        if stride < actual:
            return None, {}
        if stride == actual:
            strides[axis] = extent
        elif not isinstance(extent, int):
            gaps[name := f"gap{number}.{axis}"] = stride - actual
            strides[axis] = extent + symbol(name)
        extent, actual = strides[axis] * shape[axis], stride * int(layout.shape[axis])
    return Layout(shape, tuple(strides)), gaps
