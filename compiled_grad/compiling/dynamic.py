"""The `dynamic` argument: which axes have names, and a call's tensors with those names for their sizes."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast

from ..core.dimensions import Dimensions, Sizes
from ..core.state import State
from ..core.tensor import Tensor
from ..ir.errors import ArgumentError, ArgumentTypeError, ProgramError, RangeError
from ..ir.layout import Layout, contiguous
from ..ir.sizes import Size, is_symbol_name, symbol
from ..ir.specialize import specialize
from .arguments import Arguments
from .forms import Form, Symbols

Axes = Mapping[str, Mapping[int, str]]  # by argument, then by axis, the name of the size
_CALLS_KEPT = 1024
_EXAMPLE = 'write dynamic={"x": {0: "batch"}}'


class DynamicCall(NamedTuple):
    """The sizes that one call gives to the named axes."""

    key: tuple[Any, ...]  # like that of the arguments, but the same for all sizes
    sizes: Sizes
    layouts: dict[int, Layout]  # by the index of the state

    def new_symbols(self, states: Sequence[State]) -> Symbols:
        dimensions = Dimensions(self.sizes)
        forms = {
            states[index]: Form.spanning(specialize(layout, dimensions.symbols), states[index].type)
            for index, layout in self.layouts.items()
        }
        return Symbols(dimensions, forms)


class _Axis(NamedTuple):
    """One named axis of an argument."""

    position: int  # of its tensor among the arguments' leaves
    axis: int
    name: str
    origin: str


def parameters_of(function: Callable[..., Any]) -> inspect.Signature:
    try:
        # What has parts is a module. `nn` cannot be imported here, since its loops import tracing.
        return inspect.signature(cast(Any, function).forward if hasattr(function, "__parts__") else function)
    except ValueError:  # some built-in functions have none
        return inspect.signature(lambda *args: None)


class DynamicAxes:
    """The named axes of a function's arguments."""

    def __init__(self, function: Callable[..., Any], axes: Axes) -> None:
        if not isinstance(axes, Mapping) or not all(isinstance(named, Mapping) for named in axes.values()):
            raise ArgumentTypeError("`dynamic` maps arguments to the names of their axes", help=_EXAMPLE)
        parameters = parameters_of(function).parameters
        for argument, named in axes.items():
            if argument not in parameters and all(x.kind != x.VAR_KEYWORD for x in parameters.values()):
                raise ArgumentError(f"`dynamic` names `{argument}`, and the arguments are {list(parameters)}")
            for axis, name in named.items():
                if not (isinstance(axis, int) and isinstance(name, str) and is_symbol_name(name)):
                    raise ArgumentError(f"{axis!r}: {name!r} is not an axis and a name", help=_EXAMPLE)
        self.axes = {argument: dict(named) for argument, named in axes.items()}
        self._calls: dict[Hashable, DynamicCall | None] = {}
        self._positional = [x.name for x in parameters.values() if x.kind <= x.VAR_POSITIONAL]
        self._rest = {x.kind: x.name for x in parameters.values()}.get(inspect.Parameter.VAR_POSITIONAL)

    def _parameter(self, key: int | str) -> str | None:
        if isinstance(key, str):
            return key
        return self._positional[key] if key < len(self._positional) else self._rest

    def read(self, arguments: Arguments) -> DynamicCall | None:
        """None if the call needs a trace for its own sizes: one is 0, or a layout has no general form."""
        if call := self._calls.get(arguments.key):
            return call
        if len(self._calls) >= _CALLS_KEPT:
            self._calls.clear()
        call = self._calls[arguments.key] = _generalize(arguments, self._named(arguments))
        return call

    def _named(self, arguments: Arguments) -> Iterator[_Axis]:
        owners = (self._parameter(key) or "" for key, _ in arguments.owners())
        for position, (argument, leaf) in enumerate(zip(owners, arguments.leaves)):
            for axis, name in self.axes.get(argument, {}).items() if isinstance(leaf, Tensor) else ():
                if not -leaf.ndim <= axis < leaf.ndim:
                    raise RangeError(
                        f"`dynamic` names axis {axis} of `{argument}`, of shape {tuple(leaf.shape)}"
                    )
                yield _Axis(position, axis % leaf.ndim, name, f"axis {axis} of `{argument}`")


def _generalize(arguments: Arguments, axes: Iterable[_Axis]) -> DynamicCall | None:
    sizes: dict[str, int] = {}
    origins: dict[str, str] = {}
    shapes: dict[State, list[Size]] = {}
    positions: dict[int, State] = {}
    for position, axis, name, origin in axes:
        state = positions[position] = arguments.leaves[position]._state
        size, first = int(state.layout.shape[axis]), origins.setdefault(name, origin)
        if sizes.setdefault(name, size) != size:
            raise ProgramError(f"`{name}` is {sizes[name]} in {first}, but {size} in {origin}")
        shapes.setdefault(state, list(state.layout.shape))[axis] = symbol(name)
    if not sizes or 0 in sizes.values():
        return None
    layouts: dict[int, Layout] = {}
    for state, shape in shapes.items():
        index = arguments.states.index(state)
        if not (layout := _general(state.layout, tuple(shape), f"gap{index}", sizes)):
            return None
        layouts[index] = layout
    key = arguments.key_with({at: layouts[arguments.states.index(state)] for at, state in positions.items()})
    return DynamicCall(key, sizes, layouts)


def _general(layout: Layout, shape: tuple[Size, ...], prefix: str, sizes: dict[str, int]) -> Layout | None:
    """The layout for any sizes. What a slice skips after a dynamic row is a symbol too, added to `sizes`."""
    if layout.is_contiguous:
        return contiguous(shape)
    strides = list(layout.strides)
    extent: Size = 1  # of the axes so far, from the innermost: in general, and in this call
    actual = 1
    for axis in sorted(range(len(shape)), key=lambda a: (int(layout.strides[a]), int(layout.shape[a]))):
        stride = int(layout.strides[axis])
        if shape[axis] == 1 or (stride == 0 and isinstance(shape[axis], int)):
            strides[axis] = extent if stride == actual else 0
            continue
        if stride < actual:
            return None
        if stride == actual:
            strides[axis] = extent
        elif not isinstance(extent, int):
            sizes[name := f"{prefix}.{axis}"] = stride - actual
            strides[axis] = extent + symbol(name)
        extent, actual = strides[axis] * shape[axis], stride * int(layout.shape[axis])
    return Layout(shape, tuple(strides))
