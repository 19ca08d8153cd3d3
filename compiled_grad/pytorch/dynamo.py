"""Run a graph of Dynamo's, whose nodes are calls of PyTorch's ordinary functions."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..autograd.function import Function
from ..control import cond, while_loop
from ..ir.context import Location
from ..utils.checkpoint import checkpoint
from .boundary import call_ours, call_torch, current_interpreter

_FRAME = re.compile(r'File "(.*)", line (\d+)')


class Body:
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
        if not isinstance(target, torch._ops.HigherOrderOperator) or target.name() not in _WITH_BODIES:
            return super().call_function(target, args, kwargs)
        operands = (Body(x) if isinstance(x, torch.fx.GraphModule) else x for x in args)
        return call_ours(_WITH_BODIES[target.name()], *operands, **kwargs)


def _while_loop(condition: Body, body: Body, carried: Any, shared: Any) -> Any:
    return while_loop(lambda *x: condition(*x, *shared), lambda *x: body(*x, *shared), carried)


def _function(
    forward: Body,
    backward: Body,
    *args: Any,
    non_differentiable_idx: Sequence[int],
    dirty_idx: Any = (),
    **_: Any,
) -> Any:
    class Custom(Function):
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
    "autograd_function_apply": _function,
    "cond": cond,
    "tag_activation_checkpoint": lambda *args, **options: checkpoint(*args),
    "while_loop": _while_loop,
}
