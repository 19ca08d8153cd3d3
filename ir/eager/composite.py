"""Mark a function of values as one large op, so that a target can give it a kernel of its own."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, TypeVar, cast

from ..context import context, here, setting
from ..graph import Graph
from ..layout import contiguous
from ..placement import common_device
from ..types import NOTHING
from .storage import Storage, run
from .value import Value, trail_of

F = TypeVar("F", bound=Callable[..., Value | tuple[Value, ...]])


def composite(name: str) -> Callable[[F], F]:
    """In a trace the function becomes a `call`: of its positional values, with its keywords as attributes.

    A call has no derivative, so the function goes step by step if it must leave history. To keep the call
    in training, pass it values without history, and give its result a rule by `with_derivative`.
    """

    def decorate(decomposition: F) -> F:
        @wraps(decomposition)
        def apply(*operands: Value, **attrs: Any) -> Value | tuple[Value, ...]:
            if context.graph is None or (context.recording and any(x.step for x in operands)):
                return decomposition(*operands, **attrs)
            body = Graph()
            with setting(graph=body, location=here()):
                returned = decomposition(*[input_like(body, x) for x in operands], **attrs)
                body.outputs = [x.data for x in (returned if isinstance(returned, tuple) else [returned])]
            results = add_call(operands, {"name": name, **attrs, "body": body})
            return results if isinstance(returned, tuple) else results[0]

        return cast(F, apply)

    return decorate


def input_like(body: Graph, operand: Value) -> Value:
    storage = Storage(body.input(operand.type), operand.type, body, operand.storage.device)
    storage.owned = True  # so that nothing is built in its memory
    return Value.over(storage)


def add_call(operands: Sequence[Value], attrs: dict[str, Any], op: str = "call") -> tuple[Value, ...]:
    """Add a `call` or a `callback` to the trace, and return its results."""
    call = run(op, [x.data for x in operands], attrs, NOTHING)
    device = common_device(x.storage.device for x in operands)
    trail = trail_of(attrs.get("name", op), operands, None)
    nodes = (run("result", [call], {"position": i}, type) for i, type in enumerate(call.type.results))
    return tuple(
        Value(Storage(x, x.type, context.graph, device), contiguous(x.type.shape), None, trail) for x in nodes
    )
