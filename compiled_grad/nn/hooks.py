"""Calling a module: its `forward`, and the hooks around that."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ..autograd.function import Function
from ..autograd.hooks import RemovableHandle
from ..autograd.modes import is_grad_enabled
from ..core.tensor import Tensor
from ..ir.errors import UnsupportedError


class _Hook(NamedTuple):
    when: str
    function: Callable[..., Any]
    with_kwargs: bool = False


class Hooked:
    """The part of `Module` that calls `forward`."""

    _hooks: tuple[_Hook, ...] = ()

    def forward(self, *args: Any, **keywords: Any) -> Any:
        """What the module computes. Call the module itself, so that its hooks run too."""
        raise UnsupportedError(f"{type(self).__name__} has no forward method")

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        if not self._hooks:
            return self.forward(*args, **keywords)
        for hook in self._hooks_for("before"):
            if hook.with_kwargs:
                args, keywords = hook.function(self, args, keywords) or (args, keywords)
            elif (changed := hook.function(self, args)) is not None:
                args = _as_tuple(changed)
        watch = _GradientWatch(self, self._hooks_for("backward") if is_grad_enabled() else [])
        args = watch.inputs(args)
        result = self.forward(*args, **keywords)
        for hook in self._hooks_for("after"):
            given = (args, keywords) if hook.with_kwargs else (args,)
            changed = hook.function(self, *given, result)
            result = result if changed is None else changed
        return watch.outputs(result)

    def _hooks_for(self, when: str) -> list[_Hook]:
        return [hook for hook in self._hooks if hook.when == when]

    def _add_hook(self, hook: _Hook, prepend: bool) -> RemovableHandle:
        def remove() -> None:
            self._hooks = tuple(other for other in self._hooks if other is not hook)

        self._hooks = (hook, *self._hooks) if prepend else (*self._hooks, hook)
        return RemovableHandle(remove)

    def register_forward_pre_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False
    ) -> RemovableHandle:
        """`hook(module, args)` may return other arguments."""
        return self._add_hook(_Hook("before", hook, with_kwargs), prepend)

    def register_forward_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False
    ) -> RemovableHandle:
        """`hook(module, args, output)` may return another output."""
        return self._add_hook(_Hook("after", hook, with_kwargs), prepend)

    def register_full_backward_hook(self, hook: Callable[..., Any], prepend: bool = False) -> RemovableHandle:
        """`hook(module, grad_input, grad_output)` may return another `grad_input`."""
        return self._add_hook(_Hook("backward", hook), prepend)


def _as_tuple(items: Any) -> tuple[Any, ...]:
    return items if isinstance(items, tuple) else (items,)


class _Tap(Function):
    """Copies of tensors, whose gradients pass through a callback all at once."""

    @staticmethod
    def forward(ctx: Any, callback: Any, *tensors: Tensor) -> Any:
        ctx.callback = callback
        ctx.set_materialize_grads(False)
        return tuple(tensor.clone() for tensor in tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return None, *ctx.callback(gradients)


def _tapped(items: tuple[Any, ...], callback: Callable[[tuple[Any, ...]], Any]) -> tuple[Any, ...]:
    """The callback gets and returns one gradient for each item, None where there can be none."""
    live = [i for i, item in enumerate(items) if isinstance(item, Tensor) and item.requires_grad]

    def relay(gradients: tuple[Any, ...]) -> list[Any]:
        by_position = dict(zip(live, gradients))
        changed = callback(tuple(by_position.get(i) for i in range(len(items))))
        return [changed[i] for i in live]

    copies = dict(zip(live, _Tap.apply(relay, *(items[i] for i in live)))) if live else {}
    return tuple(copies.get(i, item) for i, item in enumerate(items))


class _GradientWatch:
    """Runs the backward hooks of one call."""

    def __init__(self, module: Hooked, hooks: list[_Hook]) -> None:
        self.module, self.hooks = module, hooks
        self.grad_output: tuple[Any, ...] = ()

    def inputs(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        self.reached = [isinstance(x, Tensor) and x.requires_grad for x in args]
        return _tapped(args, self._run) if self.hooks else args

    def outputs(self, result: Any) -> Any:
        if not self.hooks:
            return result
        parts = _tapped(_as_tuple(result), self._note)
        return getattr(type(result), "_make", tuple)(parts) if isinstance(result, tuple) else parts[0]

    def _note(self, grad_output: tuple[Any, ...]) -> tuple[Any, ...]:
        self.grad_output = grad_output
        if not any(self.reached):  # backward ends before the inputs
            self._run((None,) * len(self.reached))
        return grad_output

    def _run(self, grad_input: tuple[Any, ...]) -> tuple[Any, ...]:
        for hook in self.hooks:
            grad_input = hook.function(self.module, grad_input, self.grad_output) or grad_input
        return grad_input
