"""Trace a function for export, on arguments like those that the module will get."""

from collections import UserDict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..compiling.arguments import Arguments
from ..compiling.compiled import trace_afresh
from ..compiling.dynamic import DynamicCall, parameters_of
from ..compiling.program import Program
from ..compiling.sized import SizedProgram
from ..core import tree
from ..core.dimensions import Sizes
from ..core.state import State
from ..core.tensor import Tensor, any_state, paired, wrap
from ..ir.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from ..ir.graph import Node
from ..ir.layout import Layout
from ..ir.specialize import specialize
from ..ir.types import Type
from ..ops.creation import as_tensor
from . import nesting


class NamedSizes(NamedTuple):
    """The layout of each tensor and float among the arguments, and what its symbols are in the examples."""

    layouts: Sequence[Layout]
    examples: Sizes


class TracedFunction(NamedTuple):
    """A function of the module, with its program and the tensors that it was traced on."""

    name: str
    program: Program
    states: list[Any]
    takes: dict[str, Any]
    floats: set[State]  # the arguments that were Python's floats
    types: list[Type]  # of the arguments
    objects: list[Any]  # that it can reach

    @property
    def arguments(self) -> list[str]:
        return [name for key, shape in self.takes.items() for name in nesting.names(shape, key)]

    @property
    def captured(self) -> list[State]:
        return [self.states[index] for index in self.program.indices if index >= self.program.fresh]

    @property
    def returns(self) -> Any:
        structure, leaves = self.program.result
        return _nesting(structure, map(self._result, leaves))

    def _result(self, leaf: tuple[str, Any]) -> Any:
        kind, value = leaf
        if kind in ("tensor", "state"):
            return nesting.TENSOR
        if kind == "constant" and _is_plain(value):
            return ["constant", value]
        what = {"number": "a Python float that varies", "constant": f"a {type(value).__name__}"}
        raise UnsupportedError(
            f"`{self.name}` cannot be exported: it returns {what.get(kind, 'a Python object')}",
            help="return tensors, in tuples, lists or dicts",
        )

    @property
    def are_complex(self) -> tuple[list[bool], list[bool]]:
        """Of each argument, and of each tensor of the result."""
        made = {"tensor": self.program.recipe.tensors, "state": self.states}
        results = [made[kind][which].is_complex for kind, which in self.program.result.leaves if kind in made]
        return [state.is_complex for state in self.states[: self.program.fresh]], results

    def results(self) -> Iterator[tuple[Node, Layout, bool]]:
        """Where each tensor of the result lies in the program's graph, and whether it has a gradient."""
        graph, recipe = self.program.graph, self.program.recipe
        members = {member.index: member for buffer in self.program.buffers for member in buffer.members}
        for kind, which in self.program.result.leaves:
            if kind == "state":
                member = members[which]
                yield graph.inputs[member.buffer], member.layout, member.proxy.history() is not None
            elif kind == "tensor":
                spec = recipe.tensors[which]
                memory = recipe.variables[spec.variable].memory
                node = graph.outputs[~memory] if memory < 0 else graph.inputs[memory]
                yield node, spec.layout, spec.step is not None and not spec.cut


def trace(
    name: str, function: Callable[..., Any], examples: dict[str, Any], named: NamedSizes | None = None
) -> TracedFunction:
    """`examples` are the positional arguments, by name."""
    takes, args = placeholders(name, examples)
    arguments = Arguments(args, {})
    floats = set(arguments.states) - {any_state(x) for x in arguments.leaves if isinstance(x, Tensor)}
    types = [state.type for state in arguments.states]
    call = named and DynamicCall(arguments.key, named.examples, dict(enumerate(named.layouts)))
    program, states, reach = trace_afresh(function, arguments, call)
    if named:
        if not isinstance(program, SizedProgram) or not program.dimensions:
            raise ArgumentError(
                f"`{name}` does something special at the examples' sizes, {dict(named.examples)}",
                help="export it with larger examples",
            )
        shapes = (specialize(layout, program.dimensions.given).shape for layout in named.layouts)
        program, types = program.general, [Type(shape, type.dtype) for shape, type in zip(shapes, types)]
    return TracedFunction(name, program, states, takes, floats, types, reach.objects(arguments.objects))


def placeholders(name: str, examples: dict[str, Any]) -> tuple[dict[str, Any], tuple[Any, ...]]:
    """How each example nests, and arguments to trace with."""
    takes, args = {}, []
    for key, example in examples.items():
        leaves, structure = tree.flatten(example)
        leaves = [_placeholder(leaf, f"`{key}` of `{name}`") for leaf in leaves]
        kinds = (nesting.TENSOR if isinstance(x, Tensor | float) else ["constant", x] for x in leaves)
        takes[key] = _nesting(structure, kinds)
        args.append(tree.unflatten(structure, leaves))
    return takes, tuple(args)


def name_arguments(function: Callable[..., Any], args: Sequence[Any]) -> dict[str, Any]:
    parameters = parameters_of(function).parameters
    names = [x.name for x in parameters.values() if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]
    names += [f"input{number}" for number in range(len(names), len(args))]
    return dict(zip(names, args))


def _is_plain(value: Any) -> bool:
    return type(value) in (type(None), bool, int, float, str)


def _placeholder(leaf: Any, what: str) -> Any:
    """A module's arguments are row-major, share no memory, and have no history."""
    if isinstance(leaf, np.generic):
        leaf = leaf.item()
    if _is_plain(leaf):
        return leaf
    if not isinstance(leaf, Tensor) and not hasattr(type(leaf), "__dlpack__"):
        raise ArgumentTypeError(
            f"the argument {what} holds a {type(leaf).__name__}, which a module cannot take",
            help="pass tensors and numbers, and let the function capture anything else",
        )
    tensor = as_tensor(leaf)
    copy = wrap(any_state(tensor.detach().clone()).read())
    return paired(copy, tensor.is_complex()).requires_grad_(tensor.requires_grad)


def _nesting(structure: Any, leaves: Iterator[Any]) -> Any:
    """Named tuples become tuples, and dataclasses dicts."""
    if structure is None:
        return next(leaves)
    kind, keys, children = structure
    items = [_nesting(child, leaves) for child in children]
    if issubclass(kind, UserDict) and not any(
        nesting.names(x, "") for key, x in zip(keys, items) if key != "data"
    ):
        return items[keys.index("data")]
    if keys is None:
        return ["list" if kind is list else "tuple", items]
    if not all(type(key) in (str, int) for key in keys):
        raise UnsupportedError("the keys of an exported function's dicts must be strings or integers")
    return ["dict", [[key, item] for key, item in zip(keys, items)]]
