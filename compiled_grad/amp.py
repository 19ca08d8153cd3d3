"""Mixed precision, as in `torch.amp`."""

import operator
import warnings
from collections.abc import Callable
from functools import partial, wraps
from typing import TYPE_CHECKING, Any, NamedTuple

from .autograd.modes import Mode, no_grad
from .core import tree
from .core.devices import device as _device
from .core.devices import is_present
from .core.names import unknown_name
from .core.options import refuse
from .core.tensor import Tensor
from .ir.context import context
from .ir.errors import ArgumentError, ProgramError, UnsupportedError
from .ir.placement import HOST
from .ir.types import DType, bfloat16, float16, float32, float64
from .ops.arithmetic import where
from .ops.creation import tensor
from .ops.joining import stack
from .optim.optimizer import Optimizer, written_tensors

__all__ = ["GradScaler", "autocast", "custom_bwd", "custom_fwd"]


def _takes_effect(name: str, device: str, enabled: bool) -> bool:
    if enabled and not is_present(device):
        warnings.warn(f"{name} is switched off, because there is no {device} device", stacklevel=3)
        return False
    return enabled


class autocast(Mode):
    """For tensors on one kind of device, runs products in a half type and delicate ops in float32."""

    def __init__(
        self,
        device_type: str,
        dtype: DType | None = None,
        enabled: bool = True,
        cache_enabled: bool | None = None,
    ) -> None:
        device_type = _device(device_type).type
        enabled = _takes_effect("autocast", device_type, enabled)
        dtype = dtype or get_autocast_dtype(device_type)
        if enabled and dtype not in (bfloat16, float16):
            warnings.warn(f"autocast is switched off, because {dtype.name} is no half type", stacklevel=2)
            enabled = False
        self._device, self._dtype = device_type, dtype if enabled else None

    @property
    def _modes(self) -> dict[str, Any]:  # type: ignore[override]
        chosen = {**dict(context.autocast), self._device: self._dtype}
        return {"autocast": tuple((device, half) for device, half in sorted(chosen.items()) if half)}


def is_autocast_enabled(device_type: str = "cuda") -> bool:
    """Whether an `autocast` for this kind of device is in force."""
    return device_type in dict(context.autocast)


def get_autocast_dtype(device_type: str) -> DType:
    """The half type that `autocast` uses now, or would use by default."""
    return dict(context.autocast).get(device_type, bfloat16 if device_type == HOST else float16)


def custom_fwd(fwd: Any = None, *, device_type: str, cast_inputs: DType | None = None) -> Any:
    """For a Function's `forward`. With `cast_inputs`, it casts the floats and then runs outside autocast."""
    if fwd is None:
        return partial(custom_fwd, device_type=device_type, cast_inputs=cast_inputs)

    def cast(x: Any) -> Any:
        is_eligible = isinstance(x, Tensor) and x.is_floating_point() and x.dtype is not float64
        return x.to(cast_inputs) if is_eligible and x.device.type == device_type else x

    @wraps(fwd)
    def forward(ctx: Any, *args: Any) -> Any:
        ctx._dtype = get_autocast_dtype(device_type)
        ctx._fwd_used_autocast = is_autocast_enabled(device_type) and cast_inputs is None
        if cast_inputs is None or not is_autocast_enabled(device_type):
            return fwd(ctx, *args)
        leaves, structure = tree.flatten(args)
        with autocast(device_type, enabled=False):
            return fwd(ctx, *tree.unflatten(structure, map(cast, leaves)))

    return forward


def custom_bwd(bwd: Any = None, *, device_type: str) -> Any:
    """For a Function's `backward`, which then runs under the autocast of its `custom_fwd`."""
    if bwd is None:
        return partial(custom_bwd, device_type=device_type)

    @wraps(bwd)
    def backward(ctx: Any, *gradients: Any) -> Any:
        with autocast(device_type, ctx._dtype, ctx._fwd_used_autocast):
            return bwd(ctx, *gradients)

    return backward


class _Unscaled(NamedTuple):
    """An optimizer whose gradients have been unscaled since the last `update`."""

    optimizer: Optimizer
    finite: Tensor
    stepped: bool = False


class GradScaler:
    """Scales the loss so that small gradients survive float16, and skips each step that overflows."""

    def __init__(
        self,
        device: str = "cuda",
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        if not 0 < backoff_factor < 1 < growth_factor:
            raise ArgumentError(
                f"backoff_factor {backoff_factor} must be below 1, and growth_factor {growth_factor} above"
            )
        self._enabled = _takes_effect("GradScaler", _device(device).type, enabled)
        self._rules = growth_factor, backoff_factor, growth_interval
        place = device if self._enabled else None
        self._scale, self._finite_steps = tensor(init_scale, float32, device=place), tensor(0, device=place)
        self._unscaled: tuple[_Unscaled, ...] = ()  # since the last update

    def is_enabled(self) -> bool:
        """Whether it scales at all."""
        return self._enabled

    def get_scale(self) -> float:
        """The present factor, as a Python float."""
        return float(self._scale) if self._enabled else 1.0

    def scale(self, outputs: Any) -> Any:
        """The loss, or each of several, times the present factor."""
        if isinstance(outputs, list | tuple):
            return type(outputs)(map(self.scale, outputs))
        return outputs * self._scale.to(outputs.device) if self._enabled else outputs

    def _record(self, optimizer: Optimizer) -> _Unscaled | None:
        return next((record for record in reversed(self._unscaled) if record.optimizer is optimizer), None)

    def unscale_(self, optimizer: Optimizer) -> None:
        """Divide the optimizer's gradients by the factor now, so that they can be clipped."""
        if self._enabled:
            self._unscale(optimizer)

    def _unscale(self, optimizer: Optimizer) -> _Unscaled:
        if self._record(optimizer):
            raise ProgramError("this optimizer's gradients have been unscaled since the last update()")
        grads = [x.grad for group in optimizer.param_groups for x in group["params"] if x.grad is not None]
        if any(grad.dtype is float16 for grad in grads):
            raise ArgumentError(
                "float16 gradients cannot be unscaled, since small ones would vanish",
                help="keep the parameters in float32, and run the model under autocast",
            )
        finite = tensor(True)
        with no_grad():
            for grad in grads:
                finite = finite & grad.isfinite().all()
                grad.mul_(1 / self._scale)
        self._unscaled += (_Unscaled(optimizer, finite),)
        return self._unscaled[-1]

    def step(self, optimizer: Optimizer, *args: Any, **keywords: Any) -> Any:
        """Unscale the gradients and update, unless one of them is not finite."""
        step = partial(optimizer.step, *args, **keywords)
        if not self._enabled:
            return step()
        refuse(closure=keywords.get("closure") or any(map(callable, args)))  # its gradients would stay scaled
        record = self._record(optimizer) or self._unscale(optimizer)
        if record.stepped:
            raise ProgramError("this optimizer has stepped since the last update()")
        self._unscaled += (record._replace(stepped=True),)
        if context.graph is not None:
            return _step_or_undo(optimizer, step, record.finite)
        return step() if record.finite else None

    def update(self, new_scale: Any = None) -> None:
        """Shrink the factor after a skipped step, and grow it after enough good ones."""
        if not self._enabled:
            return
        if new_scale is not None:
            self._scale.fill_(new_scale)
        elif not self._unscaled:
            raise ProgramError("update() needs a step() before it")
        else:
            growth, backoff, interval = self._rules
            finite, grown = stack([record.finite for record in self._unscaled]).all(), self._scale * growth
            due = (self._finite_steps + 1).eq(interval)
            self._scale.copy_(
                where(finite, where(due & grown.isfinite(), grown, self._scale), self._scale * backoff)
            )
            self._finite_steps.copy_(where(finite & ~due, self._finite_steps + 1, 0))
        self._unscaled = ()

    def state_dict(self) -> dict[str, Any]:
        """The factor, its settings, and the progress towards its next growth."""
        values = self.get_scale(), *self._rules, int(self._finite_steps)
        return dict(zip(_KEYS, values)) if self._enabled else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        if self._enabled:
            if not state_dict:
                raise ProgramError("this state_dict is empty, as that of a scaler that is switched off is")
            scale, growth, backoff, interval, finite_steps = (state_dict[key] for key in _KEYS)
            self._rules = growth, backoff, interval
            self._scale.fill_(scale)
            self._finite_steps.fill_(finite_steps)


_KEYS = "scale", "growth_factor", "backoff_factor", "growth_interval", "_growth_tracker"


def _held(optimizer: Optimizer) -> list[Any]:
    return tree.flatten([vars(optimizer), list(optimizer.state.values())])[0]


def _step_or_undo(optimizer: Optimizer, step: Callable[[], Any], keep: Tensor) -> Any:
    """A graph cannot branch, so it takes the step and then chooses between old and new values."""
    with no_grad():
        before = [(written, written.clone()) for written in written_tensors(optimizer)]
        held, result = _held(optimizer), step()
        if len(now := _held(optimizer)) != len(held) or not all(map(operator.is_, now, held)):
            raise UnsupportedError(
                f"{type(optimizer).__name__} makes new state in a step, which then cannot be skipped",
                help="keep its state in tensors that it writes in place, and take the first step uncompiled",
            )
        for written, old in before:
            written.copy_(where(keep, written, old))
    return result


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        raise unknown_name(__name__, name, __all__)
