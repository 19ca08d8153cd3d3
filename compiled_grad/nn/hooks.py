"""Calling a module: its `forward`, and the hooks around that."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ..autograd.function import Function
from ..autograd.hooks import RemovableHandle
from ..autograd.modes import is_grad_enabled
from ..core.tensor import Tensor
from ..ir.errors import UnsupportedError
from .entries import entries


class _Hook(NamedTuple):
    """One function that was registered on a module."""

    when: str
    function: Callable[..., Any]
    with_kwargs: bool = False
    always_call: bool = False


class HookHolder:
    """A module or an optimizer."""

    _hooks: tuple[_Hook, ...] = ()

    def _hooks_for(self, when: str) -> list[_Hook]:
        return [hook for hook in self._hooks if hook.when == when]

    def _add_hook(self, when: str, function: Any, prepend: bool = False, *options: bool) -> RemovableHandle:
        hook = _Hook(when, function, *options)

        def remove() -> None:
            self._hooks = tuple(other for other in self._hooks if other is not hook)

        self._hooks = (hook, *self._hooks) if prepend else (*self._hooks, hook)
        return RemovableHandle(remove)


def _by_id(when: str) -> Any:
    """The hooks of one kind, as a dict."""

    def read(module: HookHolder) -> dict[int, Any]:
        return {id(hook): hook.function for hook in module._hooks_for(when)}

    def remove(module: HookHolder, key: int) -> None:
        module._hooks = tuple(hook for hook in module._hooks if id(hook) != key)

    def put(module: HookHolder, key: int, function: Any) -> None:
        if key in read(module):
            module._hooks = tuple(x._replace(function=function) if id(x) == key else x for x in module._hooks)
        else:
            module._add_hook(when, function)

    return entries(read, put, remove)


class Hooked(HookHolder):
    """The part of `Module` that calls `forward`."""

    _compiled_forward: Callable[..., Any] | None = None
    _forward_pre_hooks, _forward_hooks, _backward_hooks = map(_by_id, ("before", "after", "backward"))

    def forward(self, *args: Any, **keywords: Any) -> Any:
        """What the module computes. Call the module itself, so that its hooks run too."""
        raise UnsupportedError(f"{type(self).__name__} has no forward method")

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        if not self._hooks:
            return (self._compiled_forward or self.forward)(*args, **keywords)
        result, waiting = None, self._hooks_for("after")

        def after(hook: _Hook) -> Any:
            return hook.function(self, *((args, keywords) if hook.with_kwargs else (args,)), result)

        try:
            for hook in self._hooks_for("before"):
                if hook.with_kwargs:
                    args, keywords = hook.function(self, args, keywords) or (args, keywords)
                elif (changed := hook.function(self, args)) is not None:
                    args = _as_tuple(changed)
            watch = _GradientWatch(self)
            args = watch.inputs(args)
            result = (self._compiled_forward or self.forward)(*args, **keywords)
            waiting = self._hooks_for("after")
            while waiting:
                result = result if (changed := after(waiting.pop(0))) is None else changed
        finally:
            for hook in (hook for hook in waiting if hook.always_call):
                after(hook)
        return watch.outputs(result)

    def register_forward_pre_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False
    ) -> RemovableHandle:
        """`hook(module, args)` may return other arguments."""
        return self._add_hook("before", hook, prepend, with_kwargs)

    def register_forward_hook(
        self,
        hook: Callable[..., Any],
        *,
        prepend: bool = False,
        with_kwargs: bool = False,
        always_call: bool = False,
    ) -> RemovableHandle:
        """`hook(module, args, output)` may return another output. `always_call` is for errors too."""
        return self._add_hook("after", hook, prepend, with_kwargs, always_call)

    def register_full_backward_hook(self, hook: Callable[..., Any], prepend: bool = False) -> RemovableHandle:
        """`hook(module, grad_input, grad_output)` may return another `grad_input`."""
        return self._add_hook("backward", hook, prepend)

    def register_full_backward_pre_hook(
        self, hook: Callable[..., Any], prepend: bool = False
    ) -> RemovableHandle:
        """`hook(module, grad_output)` may return another `grad_output`."""
        return self._add_hook("before backward", hook, prepend)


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

    def __init__(self, module: Hooked) -> None:
        self.module = module
        self.pre_hooks, self.hooks = (
            module._hooks_for(when) if is_grad_enabled() else [] for when in ("before backward", "backward")
        )
        self.grad_output: tuple[Any, ...] = ()

    def inputs(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        self.reached = [isinstance(x, Tensor) and x.requires_grad for x in args]
        return _tapped(args, self._run) if self.hooks else args

    def outputs(self, result: Any) -> Any:
        if not (self.hooks or self.pre_hooks):
            return result
        parts = _tapped(_as_tuple(result), self._note)
        return getattr(type(result), "_make", tuple)(parts) if isinstance(result, tuple) else parts[0]

    def _note(self, grad_output: tuple[Any, ...]) -> tuple[Any, ...]:
        for hook in self.pre_hooks:
            grad_output = hook.function(self.module, grad_output) or grad_output
        self.grad_output = grad_output
        if not any(self.reached):  # backward ends before the inputs
            self._run((None,) * len(self.reached))
        return grad_output

    def _run(self, grad_input: tuple[Any, ...]) -> tuple[Any, ...]:
        for hook in self.hooks:
            grad_input = hook.function(self.module, grad_input, self.grad_output) or grad_input
        return grad_input
