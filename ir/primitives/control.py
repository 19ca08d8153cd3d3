"""Run-time checks, and the primitives that hold a region: a graph whose inputs are the node's operands."""

import functools
from collections.abc import Iterator
from typing import Any

from ..batching import Batcher
from ..context import Location, here
from ..effects import written_inputs
from ..errors import ArgumentError, Error, FailedAssertion, Place, ProgramError, RangeError
from ..graph import Graph, Node, type_of
from ..interpreter import interpret
from ..iterations import iterations, warn
from ..sizes import Size, symbols
from ..specialize import specialize
from ..types import NOTHING, Array, Several, Type, bool_, int64
from .define import define, require

FAILURES: dict[str, type[Error]] = {"index": RangeError, "value": ArgumentError, "runtime": ProgramError}
FAILURES |= {"assertion": FailedAssertion, "callback": ProgramError}
INDEX_SPAN = 1 << 32


def failure(attrs: dict[str, Any], location: Location, detail: int) -> Error:
    """The error of a check that did not hold. Its message may show the check's `{detail}`."""
    places: list[Place] = [(Location(file, line), label) for file, line, label in attrs.get("places", ())]
    message = attrs["message"].replace("{detail}", str(detail))
    return FAILURES[attrs["kind"]](message, *places or [(location, "")], help=attrs.get("help", ""))


def give_warning(attrs: dict[str, Any], location: Location, detail: int) -> None:
    """Report a check that only warns. Its detail holds the indices of an `{inner}` and an `{outer}` loop."""
    outer, inner = divmod(detail + INDEX_SPAN // 2, INDEX_SPAN)
    message = attrs["message"].replace("{inner}", str(inner - INDEX_SPAN // 2)).replace("{outer}", str(outer))
    warn(message, location, iterations())


def is_warning(node: Node) -> bool:
    return node.op == "check" and node.attrs["kind"] == "warning"


def _check_type(
    holds: Type, detail: Type, *, kind: str, message: str, help: str = "", places: Any = ()
) -> Type:
    require(
        (holds, detail) == (Type((), bool_), Type((), int64)), "check", "bool[] and int64[]", holds, detail
    )
    kinds = *FAILURES, "warning"
    require(kind in kinds, "check", f"a kind among {', '.join(kinds)}", kind)
    return NOTHING


def _check(holds: Array, detail: Array, **attrs: Any) -> tuple[()]:
    if not holds and attrs["kind"] == "warning":
        give_warning(attrs, here(), int(detail))
    elif not holds:
        raise failure(attrs, here(), int(detail))
    return ()


def _batch_check(batcher: Batcher, node: Node) -> Node:
    """Holds if it does for every example, and shows the detail of the first for which it does not."""
    add, (holds, detail) = batcher.add, map(batcher.spread, node.args)
    beyond, examples = batcher.full(batcher.size, Type((), int64)), add("iota", size=batcher.size)
    first = add("amin", add("where", holds, beyond, examples), axes=(0,))
    operands = add("amin", holds, axes=(0,)), add("gather", detail, first)
    return add("check", *(batcher.reshape(x, ()) for x in operands), **node.attrs)


check = define("check", _check_type, _check, batch=_batch_check, effect="raises")


def _halt_type(status: Type, *others: Type) -> Type:
    require(status == Type((2,), int64), "halt", "int64[2]", status)
    return NOTHING


def _halt(status: Array, *others: Array) -> tuple[()]:
    if status[0]:
        raise ProgramError(f"run-time check {status[0]} failed")
    return ()


# What all of a graph's checks become: if status[0] is not 0, no later node runs. Other operands
# are ready by then.
define("halt", _halt_type, _halt, effect="raises")


def _require_operands(operands: tuple[Type, ...], body: Graph) -> None:
    if operands != (expected := tuple(map(type_of, body.inputs))):
        require(False, "region", f"operands {', '.join(map(str, expected))}", *operands)


def _region_type(*operands: Type, body: Graph) -> Type:
    _require_operands(operands, body)
    require(not body.outputs, "region", "a body that writes its inputs and returns nothing", "outputs")
    return NOTHING


RANGE = Type((2,), int64)  # a limit that also says where to start


def _loop_type(
    *operands: Type, body: Graph, times: Size, index: Size = 0, limited: bool = False, reverse: bool = False
) -> Type:
    first = operands[0] if operands else "no operand"
    is_range = first == RANGE
    is_limit = is_range or first == Type((), int64)
    require(not limited or is_limit, "loop", "an int64[] or an int64[2] first, as its limit", first)
    if limited and is_range:
        is_changed = not {*body.updates, *written_inputs(body)}.isdisjoint(body.inputs[:1])
        require(not is_changed, "loop", "a body that leaves its range alone", "a write")
    return _region_type(*operands, body=body)


def iteration_numbers(
    operands: tuple[Array, ...], times: int, limited: bool = False, reverse: bool = False
) -> Iterator[int]:
    """The values of a loop's index. Going forwards, a plain limit is read again before each iteration."""
    if reverse or (limited and operands[0].shape):
        start, stop = [0, *operands[0].flat][-2:] if limited else (0, times)
        yield from range(max(start, 0), min(stop, times))[:: -1 if reverse else 1]
        return
    for iteration in range(times):
        if limited and iteration >= operands[0]:
            return
        yield iteration


def _run_loop(*operands: Array, body: Graph, times: int = 1, index: Size = 0, **how: bool) -> tuple[()]:
    for iteration in iteration_numbers(operands, times, **how):
        interpret(specialize(body, dict.fromkeys(symbols([index]), iteration)) if index else body, *operands)
    return ()


# Runs its body for each `index` below `times` and, if `limited`, below its first operand, which the body
# may lower, or within it if that is a `RANGE`. What it carries is the operands that the body writes.
define("loop", _loop_type, _run_loop, kind="region", effect="writes in body")


def _kernel_type(*operands: Type, body: Graph, starts: tuple[int, ...] = ()) -> Type:
    return _region_type(*operands, body=body)


def _run_kernel(*operands: Array, body: Graph, starts: tuple[int, ...] = ()) -> tuple[()]:
    return _run_loop(*operands, body=body)


# Runs its body once, as one dispatch. At each of `starts`, a part begins that has loops of its own.
define("kernel", _kernel_type, _run_kernel, kind="region", effect="writes in body")
UNBOUNDED = 2**31 - 1  # the `times` of a loop that only its limit ends: an index reaches a kernel in 32 bits


def _iterate(*operands: Array, **attrs: Any) -> list[Array]:
    copies = [operand.copy() for operand in operands]
    _run_loop(*copies, **attrs)
    return copies


@functools.wraps(_loop_type, assigned=())
def _iterate_type(*operands: Type, **attrs: Any) -> Type:
    _loop_type(*operands, **attrs)
    return Several.of(*operands)


# The functional form of a loop. Its results are the last values of its operands.
define("iterate", _iterate_type, _iterate, kind="region", takes_halves=True)


def _call_type(*operands: Type, name: str, body: Graph, **options: Any) -> Type:
    _require_operands(operands, body)
    require(bool(body.outputs), "call", "a body that returns something", "no outputs")
    effects = {node.primitive.effect for node in body.all_nodes()} - {None}
    require("raises" not in effects, "call", "a body without checks", "one")
    changes_inputs = body.updates or (effects and written_inputs(body))
    require(not changes_inputs, "call", "a body that leaves its inputs alone", "a write")
    for reserved in options.keys() & {"layout", "index"}:  # which the passes rewrite wherever they stand
        require(False, "call", "another name for an attribute", reserved)
    return Several.of(*map(type_of, body.outputs))


# One large op. Its body says what it computes; its name and other attributes say the same to a target.
define(
    "call",
    _call_type,
    lambda *operands, body, **_: interpret(body, *operands),
    kind="region",
    takes_halves=True,
)


def _result_type(node: Type, *, position: int) -> Type:
    require(0 <= position < len(node.results), "result", f"a node that has a result {position}", node)
    return node.results[position]


define("result", _result_type, lambda results, *, position: results[position])
