"""Calls from our code into PyTorch's, and back. Whatever crosses is converted, inside any object."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Generator, Iterator
from typing import Any
from unittest import mock

import torch
import torch.utils.checkpoint
from torch._functorch.vmap import vmap_impl
from torch.autograd.function import _SingleLevelFunction
from torch.utils._python_dispatch import _disable_current_modes

from ..autograd.function import Function
from ..func import vmap
from ..ir.context import context, setting
from ..ir.errors import UnsupportedError
from ..ir.locks import new_lock
from ..ops.random import default_generator
from ..utils.checkpoint import checkpoint
from . import namesakes
from .conversion import Conversion
from .interpreter import Interpreter

_lock = new_lock()  # PyTorch's patches, and the objects that are converted in place, are not per thread
_their_checkpoint, _their_compile = torch.utils.checkpoint.checkpoint.__wrapped__, torch.compile


class _Running(threading.local):
    """This thread's call into PyTorch code, if it is in one."""

    call: tuple[Interpreter, Conversion] | None = None


_running = _Running()


def call_torch(function: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
    """Our tensors become wrappers and our modules twins, until it returns."""
    return _call(Conversion(_resumed), [function, args, keywords])


def _call(conversion: Conversion, call: list[Any]) -> Any:
    """`call` has a function, its arguments and keywords, and whatever else that code can reach."""
    outer = _running.call
    with _lock, setting(location=None):
        conversion.enter(call)
        try:
            _running.call = (interpreter := Interpreter()), conversion
            with _patched(), interpreter.running():
                call.append(call[0](*call[1], **call[2]))
        finally:
            _running.call = outer
            conversion.leave(call)
    return call[-1]


def _resumed(conversion: Conversion, generator: Any) -> Generator[Any, Any, Any]:
    """A generator's code, as that of a context manager, runs after its call has returned."""
    method, given = generator.send, None
    while True:
        is_done, value = _call(conversion, [_advance, (method, given), {}, conversion.modules])
        if is_done:
            return value
        try:
            method, given = generator.send, (yield value)
        except BaseException as error:
            method, given = generator.throw, error


def _advance(method: Callable[[Any], Any], given: Any) -> tuple[bool, Any]:
    try:
        value = method(given)
    except StopIteration as stop:
        return True, stop.value
    if current_interpreter().has_changed_modes():
        raise UnsupportedError("the model yields inside `no_grad` or `autocast`", help="enter that yourself")
    return False, value


def call_ours(function: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
    """The way back, from within `call_torch`: wrappers and twins are ours again until it returns."""
    assert _running.call
    interpreter, conversion = call = _running.call
    with interpreter.modes(), _without_function_modes(), _disable_current_modes():
        given = conversion.leave([args, keywords])
        try:
            _running.call = None
            with setting(location=None):
                given.append(function(*given[0], **given[1]))
        finally:
            _running.call = call
            conversion.enter(given)
    return given[2]


def _without_function_modes() -> contextlib.ExitStack:
    stack = contextlib.ExitStack()
    while torch._C._len_torch_function_stack():
        stack.callback(torch.overrides._push_mode, torch.overrides._pop_mode())
    return stack


def current_interpreter() -> Interpreter:
    assert _running.call
    return _running.call[0]


@contextlib.contextmanager
def _patched() -> Iterator[None]:
    """PyTorch has no hook for a Function or a checkpoint. While it is "compiling", models avoid `if`."""
    patches = [
        (_SingleLevelFunction, "apply", classmethod(_apply)),
        (_their_checkpoint, "__dynamo_disable", _checkpoint),
        (torch.compiler, "_is_compiling_flag", context.trace is not None),
        (torch, "compile", _compile),
        (torch._functorch.apis, "vmap_impl", _vmap),
        (torch.backends.mha, "_is_fastpath_enabled", False),  # which needs nested tensors
        *((owner, "default_generator", _Generator()) for owner in (torch, torch.random)),
    ]
    if dynamo := sys.modules.get("torch._dynamo.eval_frame"):  # it stands aside, also where it is in place
        patches.append((dynamo, "_stance", dynamo.DynamoStance("force_eager")))
    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(mock.patch.object(*patch, create=True))
        yield


class _Generator:
    """In the place of PyTorch's default generator, so that the model saves, restores and seeds ours."""

    def __getattr__(self, name: str) -> Any:
        if not _running.call:
            return getattr(torch._C.default_generator, name)
        return functools.partial(call_ours, getattr(default_generator, name))


def _compile(model: Any = None, **options: Any) -> Any:
    if not _running.call:
        return _their_compile(model, **options)
    return _compile if model is None else model


def _checkpoint(function: Any, /, *args: Any, **keywords: Any) -> Any:
    if not _running.call:
        return _their_checkpoint(function, *args, **keywords)
    return call_ours(checkpoint, functools.partial(call_torch, function), *args, **keywords)


def _vmap(
    function: Any, in_dims: Any, out_dims: Any, randomness: str, chunk: Any, /, *args: Any, **keywords: Any
) -> Any:
    if not _running.call:
        return vmap_impl(function, in_dims, out_dims, randomness, chunk, *args, **keywords)

    def mapped(function: Any, /, *args: Any, **keywords: Any) -> Any:
        return vmap(function, in_dims, out_dims, randomness, chunk_size=chunk)(*args, **keywords)

    return call_ours(mapped, functools.partial(call_torch, function), *args, **keywords)


def _register_hook(tensor: Any, hook: Callable[..., Any]) -> Any:
    return tensor.register_hook(functools.partial(call_torch, hook))


namesakes.SPECIAL[torch.Tensor.register_hook] = _register_hook


def _apply(cls: Any, *args: Any, **keywords: Any) -> Any:
    if not _running.call:  # on another thread
        return super(_SingleLevelFunction, cls).apply(*args, **keywords)
    return call_ours(_function_like(cls).apply, *args, **keywords)


@functools.lru_cache(maxsize=1 << 8)
def _function_like(theirs: Any) -> type[Function]:
    """A `Function` of ours, whose methods call those of PyTorch's."""
    methods = {}
    for name in ("forward", "setup_context", "backward", "vjp", "jvp"):
        if (method := getattr(theirs, name)) is not getattr(torch.autograd.Function, name):
            ours = "backward" if name == "vjp" else name
            methods[ours] = staticmethod(functools.partial(call_torch, method))
    return type(theirs.__name__, (Function,), methods)
