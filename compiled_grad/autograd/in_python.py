"""A traced `Function` whose code needs the values of tensors, as for SciPy, becomes an island."""

from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

from ..core import tree
from ..core.number import Number
from ..core.tensor import Tensor, any_state, current_trace, paired, read, wrap
from ..core.trace import ValueNeeded
from ..core.weak import is_weak
from ..guards.handed import Handed
from ..guards.origins import Origin, origin_of
from ..guards.reach import tensors_of, walk
from ..guards.walk import RUNS_IN_PYTHON
from ..ir.context import context, here, setting
from ..ir.eager.value import Value, full
from ..ir.effects import writes
from ..ir.errors import ArgumentTypeError, UnsupportedError
from ..ir.sizes import Symbolic, symbols
from ..ir.types import Type, int64
from ..ops.exchange import is_traced_array
from ..ops.random import default_state
from ..ops.yielding import digits, weakened
from .islands import Island, add_island, array_in

METHODS = ("forward", "setup_context", "backward", "jvp")


def _code(function: Any, methods: Sequence[str]) -> list[Any]:
    found = (getattr(function, name) for name in methods)
    return [code for x in found if type(code := getattr(x, "__func__", x)) is FunctionType]


def runs_in_python(function: Any, method: str) -> bool:
    return any(code in RUNS_IN_PYTHON for code in _code(function, [method]))


def move_to_python(function: Any, methods: Sequence[str]) -> None:
    RUNS_IN_PYTHON.update(x for x in _code(function, methods) if not x.__qualname__.startswith("Function."))


class unless_values_are_needed:
    """If the block needs one, it ends there, and these methods run in Python from now on."""

    def __init__(self, function: Any, methods: Sequence[str]) -> None:
        assert context.graph
        self._function, self._methods, self._nodes = function, methods, context.graph.nodes

    def __enter__(self) -> None:
        self._start = len(self._nodes)

    def __exit__(self, kind: Any, *error: object) -> bool:
        if kind is not ValueNeeded or origin_of(self._function) is Origin.LIBRARY:
            return False
        move_to_python(self._function, self._methods)
        new = set(self._nodes[self._start :])
        return all(write.storage in new for node in new for write in writes(node))  # or it stays refused


class _Arguments:
    """Those of an island's code. What only the running graph knows of them becomes operands."""

    def __init__(self, code: Sequence[Any], arguments: Any) -> None:
        leaves, self._structure = tree.flatten(arguments)
        live = {id(x): x for x in leaves if isinstance(x, Tensor | Symbolic) or _is_stand_in(x)}
        places = {key: place for place, key in enumerate(live)}
        self._leaves = [(places[id(x)], None) if id(x) in live else (None, x) for x in leaves]
        with setting(watch=None):
            reached = walk([*code, *(x for _, x in self._leaves)], skips=())
        for found in (x for x in reached.found if _is_stand_in(x.item)):
            raise UnsupportedError(
                f"a Function that runs in Python cannot capture `{found.name}`, which changes between calls",
                help="pass it as an argument of apply",
            )
        trace = current_trace().outermost()
        self.handed = trace.handed = trace.handed or Handed()
        self.handed.add(reached)
        self.captured = [default_state(), *(found.item for found in tensors_of(reached))]
        operands = list(map(_operand, live.values()))
        self.values = [*(any_state(x).read() for x in self.captured), *(value for value, _ in operands)]
        self._converters = [convert for _, convert in operands]

    def island(self, name: str, function: Callable[[Any], Sequence[Tensor | None]]) -> Island:
        """It does not hold `self`, whose values belong to the trace."""
        structure, leaves, converters = self._structure, self._leaves, self._converters
        start = len(self.captured)

        def run(operands: Sequence[Tensor]) -> Sequence[Tensor | None]:
            live = [convert(x) for convert, x in zip(converters, operands[start:])]
            return function(tree.unflatten(structure, (x if i is None else live[i] for i, x in leaves)))

        return Island(name, run, [bool(x.step) for x in self.values], here(), self.captured)


def _is_stand_in(item: Any) -> bool:
    return type(item) is Number or is_traced_array(item)


def _operand(item: Any) -> tuple[Value, Callable[[Tensor], Any]]:
    """With what makes the item of it again."""
    if isinstance(item, Symbolic):
        return full(item, int64), Tensor.item
    if _is_stand_in(item):
        return read(item.__traced__()), Tensor.item if type(item) is Number else Tensor.numpy
    if item.is_complex():
        return any_state(item).read(), paired
    return (read(digits(item)), weakened) if is_weak(item) else (read(item), lambda tensor: tensor)


def apply_in_python(function: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """`function.apply`, while tracing."""
    arguments, returned = _Arguments([function, *_code(function, METHODS)], (args, keywords)), list[Any]()

    def apply(given: Any) -> Sequence[Tensor]:
        result = function.apply(*given[0], **given[1])
        returned[:] = returned or [result]
        return _tensors_in(result, f"{function.__name__}.forward")

    island = arguments.island(function.__name__, apply)
    if declared := getattr(function, "outputs_like", None):
        returned.append(declared(*args, **keywords))
        likes = _tensors_in(returned[0], f"{function.__name__}.outputs_like")
        island.results = [any_state(x).type for x in likes]
    else:
        likes = _rehearse(island, arguments)
        island.results = [x._state.type for x in likes]
    steps = [None if i < len(arguments.captured) else x.step for i, x in enumerate(arguments.values)]
    results = add_island(island, arguments.values, steps)
    if not declared:
        current_trace().note_examples(results, list(map(array_in, likes)))
        results = [x if like._state.history() else x.with_step(None) for x, like in zip(results, likes)]
    tensors = (paired(wrap(x), like._state.is_complex) for x, like in zip(results, likes))
    like, returned[0] = returned[0], None
    return (
        tuple(None if x is None else next(tensors) for x in like)
        if isinstance(like, tuple)
        else next(tensors)
    )


def _rehearse(island: Island, arguments: _Arguments) -> list[Any]:
    """Only a run tells the shapes of its results."""
    if symbols(size for x in arguments.values for size in x.shape):
        raise UnsupportedError(
            f"`{island.name}` runs in Python, so its shapes at other dynamic sizes are not known",
            help="give it a static method outputs_like, which takes apply's arguments",
        )
    try:
        with arguments.handed.rehearsing():
            return list(island.start(current_trace().examples(arguments.values)).outputs)
    except Exception as error:
        error.add_note(
            f"To learn its shapes, `{island.name}` runs while tracing, even in a branch that is not taken. "
            "A static method outputs_like spares that run."
        )
        raise


def _tensors_in(result: Any, source: str) -> list[Tensor]:
    items = [x for x in result if x is not None] if isinstance(result, tuple) else [result]
    for item in (x for x in items if not isinstance(x, Tensor)):
        raise ArgumentTypeError(
            f"to be compiled, {source} must return a tensor or a tuple of them, not {type(item).__name__}",
            (here(), ""),
            help="convert it with as_tensor()",
        )
    return items


def call_in_python(
    name: str,
    code: Any,
    function: Callable[[Any], Sequence[Tensor | None]],
    given: Any,
    results: Sequence[Type],
) -> list[Value]:
    """`function(given)`, while tracing. `code` is the user's part of it."""
    arguments = _Arguments([code], given)
    island = arguments.island(name, function)
    island.results = results
    return add_island(island, arguments.values, [x.step for x in arguments.values])
