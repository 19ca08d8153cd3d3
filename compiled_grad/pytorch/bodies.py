"""Graphs of Dynamo's as functions of our tensors, and PyTorch's ops that take such graphs or functions."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..autograd.function import Function
from ..control import cond, scan, while_loop
from ..ir.context import Location
from ..ir.errors import UnsupportedError
from ..ops.joining import cat
from ..utils.checkpoint import checkpoint
from .boundary import call_ours, call_torch, current_interpreter
from .interpreter import models_line

_FRAME = re.compile(r'File "(.*)", line (\d+)')


class GraphFunction:
    """A graph as a function of our tensors."""

    def __init__(self, module: torch.fx.GraphModule) -> None:
        self._module = module

    def __traced__(self) -> tuple[()]:
        return ()  # Dynamo has guarded all that it depends on

    def __call__(self, *inputs: Any) -> Any:
        return call_torch(_Runner(self._module).run, *inputs)


class _Runner(torch.fx.Interpreter):
    """Errors and profiles name the line that a node came from."""

    def __init__(self, module: torch.fx.GraphModule) -> None:
        super().__init__(module)
        self.extra_traceback = False

    def run_node(self, node: torch.fx.Node) -> Any:
        frames = [x for x in _FRAME.findall(node.stack_trace or "") if not x[0].startswith(torch.__path__[0])]
        if frames:
            current_interpreter().location = Location(frames[-1][0], int(frames[-1][1]))
        return super().run_node(node)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if isinstance(target, torch._ops.HigherOrderOperator):
            return call_higher_order(target, args, kwargs)
        return super().call_function(target, args, kwargs)


def call_higher_order(op: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    if op.name() not in _WITH_BODIES:
        place = current_interpreter().location or models_line(), ""
        raise UnsupportedError(f"the model uses an op that this library lacks: {op.name()}", place)
    return call_ours(_WITH_BODIES[op.name()], *map(_as_ours, args), **keywords)


def _as_ours(operand: Any) -> Any:
    if isinstance(operand, torch.fx.GraphModule):
        return GraphFunction(operand)
    return functools.partial(call_torch, operand) if callable(operand) else operand


def _associative_scan(combine: GraphFunction, xs: Sequence[Any], shared: Sequence[Any]) -> Any:
    def advance(total: Sequence[Any], rows: Sequence[Any]) -> Any:
        return [list(combine(*total, *rows, *shared))] * 2

    if xs[0].shape[0] == 1:
        return tuple(xs)
    totals = scan(advance, [x[0] for x in xs], [x[1:] for x in xs])[1]
    return tuple(cat([x[:1], rest]) for x, rest in zip(xs, totals))


def _while_loop(condition: GraphFunction, body: GraphFunction, carried: Any, shared: Any) -> Any:
    return while_loop(lambda *x: condition(*x, *shared), lambda *x: body(*x, *shared), carried)


def _function(
    forward: GraphFunction,
    backward: GraphFunction,
    *args: Any,
    non_differentiable_idx: Sequence[int],
    dirty_idx: Any = (),
    **_: Any,
) -> Any:
    class Custom(Function):
        """PyTorch's Function, as one of ours."""

        @staticmethod
        def forward(ctx: Any, *args: Any) -> Any:
            outputs, ctx.kept = forward(*args)
            listed = outputs if isinstance(outputs, tuple | list) else [outputs]
            ctx.mark_dirty(*(listed[i] for i in dirty_idx))
            ctx.mark_non_differentiable(*(listed[i] for i in non_differentiable_idx))
            return outputs

        @staticmethod
        def backward(ctx: Any, *gradients: Any) -> Any:
            return backward(*gradients, *ctx.kept)

    return Custom.apply(*args)


_WITH_BODIES: dict[str, Callable[..., Any]] = {
    "associative_scan": _associative_scan,
    "autograd_function_apply": _function,
    "cond": cond,
    "tag_activation_checkpoint": lambda *args, **options: checkpoint(*args),
    "while_loop": _while_loop,
}
