"""Functions that see, or replace, a tensor's gradient during backward."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ..core.state import State, holder, receiver
from ..core.tensor import Tensor, any_state, paired, wrap
from ..ir.eager.history import Step
from ..ir.eager.value import Value
from ..ir.errors import ProgramError, UnsupportedError
from ..ops.gate import takes_complex
from ..ops.registry import method


class RemovableHandle:
    """`remove()` takes a hook off again, and so does the end of a `with` block."""

    def __init__(self, remove: Callable[[], Any]) -> None:
        self.remove = remove

    def __enter__(self) -> "RemovableHandle":
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()


@dataclass(eq=False)
class Hook:
    """One function that was registered on a tensor."""

    function: Callable[[Tensor], Tensor | None]
    too_late: bool = (
        False  # to change what flows on, because a compiled backward has already used the gradient
    )
    neighbours: list[Any] = field(default_factory=list)  # the hooks of its tensor, itself among them
    is_complex: bool = False

    def remove(self) -> None:
        self.neighbours[:] = [other for other in self.neighbours if other is not self]

    def __call__(self, gradient: Value) -> Value:
        given = paired(wrap(gradient), self.is_complex)
        expected, result = any_state(given).tensor_type, self.function(given)
        returned = any_state(result).tensor_type if isinstance(result, Tensor) else type(result).__name__
        if result is not None and returned != expected:
            raise ProgramError(f"a hook must return None or a {expected}, and this one returned {returned}")
        if self.too_late and result is not None and result is not given:
            raise UnsupportedError(
                "this hook changes the gradient of a compiled result that other results depend on",
                help="register the hook inside the function",
            )
        return any_state(given if result is None else result).read()


@dataclass(eq=False, kw_only=True)
class PostHook(Hook):
    """A hook that `accumulate` calls once `.grad` is set. It leaves the gradient alone."""

    tensor: Tensor

    def __call__(self, gradient: Value) -> Value:
        return gradient


@takes_complex
@method()
def register_post_accumulate_grad_hook(self: Tensor, hook: Callable[[Tensor], None]) -> RemovableHandle:
    """Call `hook` with this leaf each time that a backward has added to its `.grad`."""
    if not self.is_leaf:
        raise ProgramError("a post-accumulate hook needs a leaf, and this tensor is computed from others")
    return RemovableHandle(attach(any_state(self), PostHook(hook, tensor=self)).remove)


@takes_complex
@method()
def register_hook(self: Tensor, hook: Callable[[Tensor], Tensor | None]) -> RemovableHandle:
    """Call `hook` with this tensor's gradient in each backward. It may return a replacement."""
    return RemovableHandle(attach(any_state(self), Hook(hook)).remove)


def attach(state: State, hook: Hook) -> Hook:
    if (step := state.history()) is None:
        raise ProgramError("cannot register a hook on a tensor that doesn't require gradient")
    state.changed()
    hook.is_complex = state.is_complex
    return attach_to(step, hook)


def attach_to(step: Step, hook: Hook) -> Hook:
    target = receiver(step)
    target.hooks = target.hooks or []
    hook.too_late, hook.neighbours = target is not step, target.hooks
    target.hooks.append(hook)
    if state := holder(target):
        state.changed()
    return hook


@takes_complex
@method()
def retain_grad(self: Tensor) -> None:
    """Does nothing: every tensor that the program still holds gets its `.grad`."""
    if not self.requires_grad:
        raise ProgramError("cannot retain_grad on a tensor that doesn't require gradient")
