"""A module cannot trace again. So it carries a *case* of a function for each special size that is asked for.

A case is the same function, traced with some of its dynamic sizes fixed. The host chooses by a call's sizes.
"""

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from ..core import tree
from ..core.dimensions import Sizes
from ..core.tensor import Tensor
from ..ir.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from ..ir.layout import contiguous
from ..ir.sizes import Size, substitute, symbol, symbols
from ..ir.specialize import specialize
from ..ir.types import Type
from ..ops.creation import arange
from .bundle import ModuleFunction, ports
from .traces import NamedSizes, placeholders

SpecialSizes = Mapping[str, Collection[int]]


def require_special_sizes(special: SpecialSizes) -> None:
    def is_valid(values: Any) -> bool:
        return isinstance(values, Collection) and all(type(x) is int and x >= 0 for x in values)

    if not isinstance(special, Mapping) or not all(map(is_valid, special.values())):
        raise ArgumentTypeError(
            "`special_sizes` maps the names of dynamic sizes to lists of sizes",
            help='write special_sizes={"batch": [0, 1]}',
        )


def require_used(special: SpecialSizes, types: Sequence[Type]) -> None:
    """`types` are those of all the functions' arguments."""
    if unknown := [name for name in special if name not in _names(types)]:
        raise ArgumentError(
            f"`special_sizes` names {unknown[0]!r}, and the functions' dynamic sizes are {_names(types)}"
        )


def choices(special: SpecialSizes, types: Sequence[Type]) -> Iterator[dict[str, int]]:
    """Each way to fix some sizes of these arguments. Those that fix the most come first."""
    names = [name for name in _names(types) if name in special]
    for count in range(len(names), 0, -1):
        for chosen in itertools.combinations(names, count):
            for values in itertools.product(*(sorted(set(special[name])) for name in chosen)):
                yield dict(zip(chosen, values))


def resized(
    name: str, examples: dict[str, Any], named: NamedSizes, types: Sequence[Type], fixed: Sizes
) -> tuple[dict[str, Any], NamedSizes | None]:
    """The examples of a case, and the sizes that stay dynamic. `types` say how the sizes are related."""
    leaves, structure = tree.flatten(placeholders(name, examples)[1])
    positions = (n for n, leaf in enumerate(leaves) if isinstance(leaf, Tensor | float))
    layouts, sizes = [], {}
    for position, layout, type in zip(positions, named.layouts, types):
        shape, example = list(_fix(type, fixed).shape), _fix(type, {**named.examples, **fixed}).shape
        for axis, size in enumerate(layout.shape):
            if not isinstance(size, int):
                leaves[position] = _repeated(leaves[position], axis, int(example[axis]))
            if not isinstance(shape[axis], int):
                shape[axis], sizes[str(size)] = size, int(example[axis])
        layouts.append(contiguous(tuple(shape)))
    arguments = dict(zip(examples, tree.unflatten(structure, leaves)))
    return arguments, NamedSizes(layouts, sizes) if sizes else None


def add_case(function: ModuleFunction, case: ModuleFunction, fixed: Sizes) -> None:
    """A caller cannot tell which of them runs, so the case must have the function's signature."""
    arguments = [node for node, feed in zip(case.graph.inputs, case.inputs) if isinstance(feed, str)]
    count = len(case.results) + case.saves
    contents = dict(zip(case.written, case.graph.outputs[count:]))
    if contents.keys() <= set(function.written):  # a write of no elements leaves no trace
        case.graph.outputs[count:] = [contents.get(n, arguments[n]) for n in function.written]
        case.written = function.written

    def signature(x: ModuleFunction) -> object:
        types = [[_fix(type, fixed) for _, type in side] for side in ports(x)]
        return types, x.returns, x.written, x.complex_results

    if signature(case) != signature(function):
        raise UnsupportedError(
            f"`{function.name}` returns or writes other tensors at the sizes {dict(fixed)} than at others",
            help="export it under a second name, with examples of those sizes",
        )
    case.fixed = dict(fixed)
    function.cases.append(case)


def _names(types: Sequence[Type]) -> list[str]:
    return sorted(set(map(str, symbols(size for type in types for size in type.shape))))


def _fix(type: Type, fixed: Sizes) -> Type:
    """Each trace has symbols of its own, so those that are left become plain names."""
    plain: dict[str, Size] = {x: symbol(str(x)) for x in symbols(type.shape)}
    return Type(tuple(substitute(size, fixed) for size in specialize(type, plain).shape), type.dtype)


def _repeated(example: Tensor, axis: int, length: int) -> Tensor:
    positions = arange(length, device=example.device) % example.size(axis)
    result: Tensor = example.detach().index_select(axis, positions)
    return result.requires_grad_(example.requires_grad)
