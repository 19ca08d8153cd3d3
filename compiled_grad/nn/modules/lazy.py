"""Layers that take the size of their input from their first call."""

from typing import Any, ClassVar

from ...core.tensor import Tensor
from ...ir.context import context
from ...ir.errors import ArgumentError, ProgramError
from ..functional.windows import is_batch
from ..module import Module
from ..parameter import UninitializedBuffer, UninitializedParameter, is_lazy
from . import batchnorm, conv
from .linear import Linear


class LazyModuleMixin(Module):
    """Before the first call it runs `initialize_parameters`, and then becomes a `cls_to_become`."""

    cls_to_become: ClassVar[type | None] = None

    def __init__(self, *args: Any, **keywords: Any) -> None:
        super().__init__(*args, **keywords)
        self.register_forward_pre_hook(_initialize, with_kwargs=True)

    def initialize_parameters(self, *args: Any, **keywords: Any) -> None:
        """Gets the arguments of `forward`, and must `materialize` each uninitialized tensor."""
        raise NotImplementedError

    def has_uninitialized_params(self) -> bool:
        """Whether a parameter or a buffer of its own has no shape yet."""
        return any(map(is_lazy, (*self.parameters(recurse=False), *self.buffers(recurse=False))))


def _initialize(module: LazyModuleMixin, args: Any, keywords: Any) -> None:
    name = type(module).__name__
    if context.graph is not None and module.has_uninitialized_params():
        raise ProgramError(f"a {name} cannot get its shapes in a trace", help="call the model once first")
    module.initialize_parameters(*args, **keywords)
    if module.has_uninitialized_params():
        raise ProgramError(f"this {name} still has uninitialized tensors after initialize_parameters")
    module._hooks = tuple(hook for hook in module._hooks if hook.function is not _initialize)
    module.__class__ = module.cls_to_become or type(module)


class _Lazy(LazyModuleMixin):
    """Made as its last base is, with 0 for the first argument."""

    def __init_subclass__(cls) -> None:
        cls.cls_to_become = cls.__bases__[-1] if cls.__module__ == __name__ else cls.cls_to_become

    def __init__(self, *args: Any, **keywords: Any) -> None:
        super().__init__(0, *args, **keywords)
        for name, tensor in self._saved_tensors().items():
            if tensor.ndim:
                kind = UninitializedParameter if tensor.requires_grad else UninitializedBuffer
                setattr(self, name, kind(tensor.requires_grad, tensor.device, tensor.dtype))

    def _fit(self, input: Tensor) -> tuple[int, ...]:
        """Note the size of the input, and return the shape of the weight."""
        raise NotImplementedError

    def _outputs(self, weight: tuple[int, ...]) -> int:
        return weight[0]

    def initialize_parameters(self, input: Tensor, *args: Any, **keywords: Any) -> None:
        """Give the parameters their shapes and their initial values, unless they have been loaded."""
        shape, lacking = self._fit(input), self.has_uninitialized_params()
        for name, tensor in self._saved_tensors().items():
            if is_lazy(tensor):
                tensor.materialize(shape if name == "weight" else [self._outputs(shape)])
        if lacking:
            self.reset_parameters()

    def reset_parameters(self) -> None:
        """Give the parameters their initial values again, if they have shapes."""
        if not self.has_uninitialized_params():
            super().reset_parameters()  # type: ignore[misc]


class LazyLinear(_Lazy, Linear):
    """A `Linear` without `in_features`."""

    def _fit(self, input: Tensor) -> tuple[int, ...]:
        self.in_features = input.shape[-1]
        return self.out_features, self.in_features


class _LazyConv(_Lazy, conv._ConvNd):
    """A convolution that takes its input channels from its first input."""

    def _fit(self, input: Tensor) -> tuple[int, ...]:
        channels = input.shape[is_batch(input, self._rank, type(self).__name__)]
        if channels % self.groups:
            raise ArgumentError(f"{channels} channels do not divide into {self.groups} groups")
        self.in_channels = channels
        return self._channel_axes() + self.kernel_size

    def _outputs(self, weight: tuple[int, ...]) -> int:
        return self.out_channels


class _LazyNorm(_Lazy, batchnorm._ChannelNorm):
    """A norm that takes its channels from its first input."""

    def __init__(
        self,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        *args: Any,
        **keywords: Any,
    ) -> None:
        super().__init__(eps, momentum, affine, track_running_stats, *args, **keywords)

    def _fit(self, input: Tensor) -> tuple[int, ...]:
        self._check_input_dim(input)
        axis = 1 - self._ranks[-1] if isinstance(self, batchnorm._InstanceNorm) else 1  # it may have no batch
        self.num_features = input.shape[axis]
        return (self.num_features,)


class LazyConv1d(_LazyConv, conv.Conv1d):
    """A `Conv1d` without `in_channels`."""


class LazyConv2d(_LazyConv, conv.Conv2d):
    """A `Conv2d` without `in_channels`."""


class LazyConv3d(_LazyConv, conv.Conv3d):
    """A `Conv3d` without `in_channels`."""


class LazyConvTranspose1d(_LazyConv, conv.ConvTranspose1d):
    """A `ConvTranspose1d` without `in_channels`."""


class LazyConvTranspose2d(_LazyConv, conv.ConvTranspose2d):
    """A `ConvTranspose2d` without `in_channels`."""


class LazyConvTranspose3d(_LazyConv, conv.ConvTranspose3d):
    """A `ConvTranspose3d` without `in_channels`."""


class LazyBatchNorm1d(_LazyNorm, batchnorm.BatchNorm1d):
    """A `BatchNorm1d` without `num_features`."""


class LazyBatchNorm2d(_LazyNorm, batchnorm.BatchNorm2d):
    """A `BatchNorm2d` without `num_features`."""


class LazyBatchNorm3d(_LazyNorm, batchnorm.BatchNorm3d):
    """A `BatchNorm3d` without `num_features`."""


class LazyInstanceNorm1d(_LazyNorm, batchnorm.InstanceNorm1d):
    """An `InstanceNorm1d` without `num_features`."""


class LazyInstanceNorm2d(_LazyNorm, batchnorm.InstanceNorm2d):
    """An `InstanceNorm2d` without `num_features`."""


class LazyInstanceNorm3d(_LazyNorm, batchnorm.InstanceNorm3d):
    """An `InstanceNorm3d` without `num_features`."""
