"""Run-time checks, and the primitives that hold a region: a graph whose inputs are the node's operands."""

import functools
from collections.abc import Iterator
from typing import Any

from ..context import Location, here
from ..errors import ArgumentError, Error, FailedAssertion, Place, ProgramError, RangeError
from ..graph import Graph
from ..sizes import Size, symbols
from ..specialize import specialize
from ..types import NOTHING, Array, Type, bool_, int64
from .define import define, require

FAILURES: dict[str, type[Error]] = {"index": RangeError, "value": ArgumentError, "runtime": ProgramError}
FAILURES["assertion"] = FailedAssertion


def failure(attrs: dict[str, Any], location: Location, detail: int) -> Error:
    """The error of a check that did not hold. Its message may show the check's `{detail}`."""
    places: list[Place] = [(Location(file, line), label) for file, line, label in attrs.get("places", ())]
    message = attrs["message"].replace("{detail}", str(detail))
    return FAILURES[attrs["kind"]](message, *places or [(location, "")], help=attrs.get("help", ""))


def _check_type(
    holds: Type, detail: Type, *, kind: str, message: str, help: str = "", places: Any = ()
) -> Type:
    require(
        (holds, detail) == (Type((), bool_), Type((), int64)), "check", "bool[] and int64[]", holds, detail
    )
    require(kind in FAILURES, "check", f"a kind among {', '.join(FAILURES)}", kind)
    return NOTHING


def _check(holds: Array, detail: Array, **attrs: Any) -> tuple[()]:
    if not holds:
        raise failure(attrs, here(), int(detail))
    return ()


check = define("check", _check_type, _check)


def _halt_type(status: Type) -> Type:
    require(status == Type((2,), int64), "halt", "int64[2]", status)
    return NOTHING


def _halt(status: Array) -> tuple[()]:
    if status[0]:
        raise ProgramError(f"run-time check {status[0]} failed")
    return ()


# What all of a graph's checks become: if status[0] is not 0, no later node runs.
define("halt", _halt_type, _halt)


def _region_type(*operands: Type, body: Graph) -> Type:
    expected = [node.type for node in body.inputs]
    require(list(operands) == expected, "region", f"operands {', '.join(map(str, expected))}", *operands)
    require(not body.outputs, "region", "a body that writes its inputs and returns nothing", "outputs")
    return NOTHING


def _loop_type(
    *operands: Type, body: Graph, times: Size, index: Size = 0, limited: bool = False, reverse: bool = False
) -> Type:
    first = operands[0] if operands else "no operand"
    require(not limited or first == Type((), int64), "loop", "an int64[] first, as its limit", first)
    return _region_type(*operands, body=body)


def _turns(
    operands: tuple[Array, ...], times: int, limited: bool = False, reverse: bool = False
) -> Iterator[int]:
    if reverse:
        yield from reversed(range(min(times, int(operands[0])) if limited else times))
        return
    for turn in range(times):
        if limited and turn >= operands[0]:
            return
        yield turn


def _run_loop(*operands: Array, body: Graph, times: int = 1, index: Size = 0, **how: bool) -> tuple[()]:
    from ..interpreter import interpret

    for turn in _turns(operands, times, **how):
        interpret(specialize(body, dict.fromkeys(symbols([index]), turn)) if index else body, *operands)
    return ()


# Runs its body for each `index` below `times` and, if `limited`, below its first operand, which the body
# may lower. What it carries is the operands that the body writes.
define("loop", _loop_type, _run_loop)
# Runs its body once, as one dispatch.
define("kernel", _region_type, _run_loop)
UNBOUNDED = 2**31 - 1  # the `times` of a loop that only its limit ends: an index reaches a kernel in 32 bits


def _iterate(*operands: Array, **attrs: Any) -> list[Array]:
    copies = [operand.copy() for operand in operands]
    _run_loop(*copies, **attrs)
    return copies


@functools.wraps(_loop_type, assigned=())
def _iterate_type(*operands: Type, **attrs: Any) -> Type:
    _loop_type(*operands, **attrs)
    return Type((0,), int64)


# The functional form of a loop, and the last value of one of its operands.
define("iterate", _iterate_type, _iterate)
define("carried", lambda loop, *, position, type: type, lambda loop, *, position, type: loop[position])
