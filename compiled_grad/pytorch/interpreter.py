"""Takes over each op that PyTorch code calls, and runs ours.

Most have a namesake here. The others go on into PyTorch until they are ATen ops, which `aten` knows or
which PyTorch can write in terms of simpler ones.
"""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from types import FunctionType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, redispatch_function
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ..core.state import tracking
from ..core.tensor import Tensor
from ..ir.context import Location, context, is_library_file, setting
from ..ir.errors import UnsupportedError
from ..ir.placement import HOST
from ..ops.creation import zeros
from . import aten, namesakes
from .wrappers import Float, Integer, Wrapper, our_constant, unwrap, wrap

_NOT_THE_MODELS = os.path.dirname(torch.__file__) + os.sep, contextlib.__file__
_PLACEMENT = "device", "layout", "pin_memory"  # a tensor on the host goes with any device


def models_line() -> Location:
    frame = sys._getframe(1)
    while frame.f_back and (
        is_library_file(file := frame.f_code.co_filename) or file.startswith(_NOT_THE_MODELS)
    ):
        frame = frame.f_back
    return Location(frame.f_code.co_filename, frame.f_lineno)


def _torch_modes() -> tuple[bool, Any]:
    return torch.is_grad_enabled(), torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")


class Interpreter(TorchFunctionMode):
    """The mode that takes over PyTorch's ops, for one call into its code."""

    def __init__(self) -> None:
        super().__init__()
        self.missing: dict[str, Location] = {}
        self.location: Location | None = None  # for generated code, in place of the stack's
        self._dispatcher, self._drawn = _Dispatcher(self), None
        self._decomposing: list[Any] = []

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """PyTorch's modes start as ours are. The ops that we lack are refused together, at the end."""
        half = next((dtype for _, dtype in context.autocast), None)
        autocast = torch.autocast("cpu", wrap(half), enabled=half is not None)
        try:
            with torch.inference_mode(False), torch.set_grad_enabled(tracking()), autocast:
                self._first_modes = _torch_modes()
                with self, self._dispatcher:
                    yield
        except Exception:
            if not self.missing:  # else it may come of a placeholder's values
                raise
        if self.missing:
            raise UnsupportedError(
                f"the model uses ops that this library lacks: {', '.join(self.missing)}",
                *((location, name) for name, location in self.missing.items()),
            )

    def has_changed_modes(self) -> bool:
        return _torch_modes() != self._first_modes

    def modes(self) -> setting:
        """Ours, with the changes that the code has made to PyTorch's."""
        (has_grad, half), modes = _torch_modes(), dict[str, Any]()
        if has_grad != self._first_modes[0]:
            modes |= {"recording": True, "hidden": False} if has_grad else {"recording": False}
        if half != self._first_modes[1]:
            devices = [device for device, _ in context.autocast] or [HOST]
            modes["autocast"] = tuple((device, our_constant(half)) for device in devices if half)
        return setting(location=self.location or models_line(), **modes)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, drawn, self._drawn = kwargs or {}, self._drawn, None
        if isinstance(func, torch._ops.OpOverloadPacket):
            func = aten.overload_for(func, args, kwargs)
        if isinstance(func, torch._ops.OpOverload):
            return self.dispatch(func, args, kwargs)
        if isinstance(func, torch._ops.HigherOrderOperator):
            from .bodies import call_higher_order

            return call_higher_order(func, args, kwargs)
        # Speech and translation models skip a layer `if rand([]) < p`, where p is mostly 0.
        if func is torch.Tensor.lt and args[0] is drawn and type(args[1]) is float and args[1] == 0:
            return wrap(zeros(drawn.inner.shape, dtype=bool))
        if ours := namesakes.find(func, options := namesakes.without_defaults(func, kwargs)):
            result = self._apply(ours, args, options)
            self._drawn = result if func is torch.rand else None
            return result
        if type(func) is FunctionType:
            with self:
                return redispatch_function(func, types, args, kwargs)
        if not namesakes.is_attribute(func):
            self.require_static(func, args, kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    def _apply(self, ours: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        with self.modes():
            args, keywords = unwrap(args), {k: unwrap(x) for k, x in kwargs.items() if k not in _PLACEMENT}
            if self.missing:  # the values are placeholders now, and must not reach a buffer
                args = tree_map_only(Tensor, lambda x: x.clone(), args)
            return wrap(ours(*args, **keywords))

    def dispatch(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if ours := aten.find(op):
            return self._apply(ours, args, kwargs)
        simpler = aten.decomposition(op) or _custom(op)
        if not simpler and op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
            self.require_static(op, args, kwargs)
            simpler = op.decompose
        if not simpler or op in self._decomposing:  # a decomposition may lead back to its own op
            self.missing.setdefault(str(op.overloadpacket), self.location or models_line())
            return _placeholder(op, args, kwargs)
        self._decomposing.append(op)
        try:
            with self, contextlib.nullcontext() if self._dispatcher.is_active else self._dispatcher:
                return simpler(*args, **kwargs)
        finally:
            self._decomposing.pop()

    def require_static(self, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
        """PyTorch's C++ would not know such sizes."""
        for x in tree_leaves((args, kwargs)):
            if type(x) in (Integer, Float) or (type(x) is Wrapper and x.known is None):
                raise UnsupportedError(
                    f"{func.__name__} cannot take a size or a number that is known only at run time",
                    (self.location or models_line(), ""),
                )


class _Dispatcher(TorchDispatchMode):
    """Hears of the ATen ops that PyTorch's C++ calls."""

    def __init__(self, interpreter: Interpreter) -> None:
        super().__init__()
        self._interpreter = interpreter

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # that would import it, which takes seconds

    @property
    def is_active(self) -> bool:
        return torch.utils._python_dispatch._get_current_dispatch_mode() is self

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._interpreter.require_static(func, args, kwargs or {})
        with torch._C._EnableTorchFunction():
            return self._interpreter.dispatch(func, args, kwargs or {})


def _custom(op: Any) -> Any:
    """The Python of an op that `torch.library.custom_op` defined, with the backward that it was given."""
    if not (defined := torch._library.custom_ops.OPDEFS.get(op._name)):
        return None
    methods = {"forward": defined._init_fn, "setup_context": defined._setup_context_fn or (lambda *_: None)}
    methods |= {"backward": defined._backward_fn} if defined._backward_fn else {}
    function: Any = type(
        op.__name__, (torch.autograd.Function,), {k: staticmethod(x) for k, x in methods.items()}
    )
    return function.apply


def _placeholder(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Zeros in the shape of the results, with which the model goes on to show what else it needs."""
    with torch._C.DisableTorchFunction(), no_dispatch():
        args, kwargs = tree_map_only(
            torch.Tensor, lambda x: torch.zeros(x.shape, dtype=x.dtype), (args, kwargs)
        )
        return tree_map_only(
            torch.Tensor,
            lambda x: wrap(zeros(tuple(x.shape), dtype=our_constant(x.dtype))),
            op(*args, **kwargs),
        )
