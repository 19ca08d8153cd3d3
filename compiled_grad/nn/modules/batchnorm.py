"""Norms with statistics for each channel, which they can remember for evaluation."""

from typing import Any, ClassVar

from ...core.tensor import Tensor
from ...distributed import get_world_size, is_initialized
from ...ir.errors import ArgumentError, UnsupportedError
from ...ir.types import DType, int64
from ...ops.creation import ones, zeros
from .. import functional as F
from ..module import Module
from .normalization import Affine


class _ChannelNorm(Affine):
    """A norm with a weight, a bias and running statistics for each channel."""

    _printed = "num_features eps= momentum= affine= bias= track_running_stats="
    _ranks: ClassVar[tuple[int, ...]]  # of the inputs that it takes

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Any = None,
        dtype: DType | None = None,
        *,
        bias: bool = True,
    ) -> None:
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.affine, self.track_running_stats = affine, track_running_stats
        statistics = {
            "running_mean": zeros(num_features, device=device, dtype=dtype),
            "running_var": ones(num_features, device=device, dtype=dtype),
            "num_batches_tracked": zeros((), device=device, dtype=int64),
        }
        for name, statistic in statistics.items():
            self.register_buffer(name, statistic if track_running_stats else None)
        super().__init__([num_features], affine, bias, device, dtype)

    def reset_running_stats(self) -> None:
        """Forget the batches that were seen."""
        if self.track_running_stats:
            self.running_mean.zero_()
            self.running_var.fill_(1)
            self.num_batches_tracked.zero_()

    def reset_parameters(self) -> None:
        """Give the parameters their initial values again."""
        super().reset_parameters()
        self.reset_running_stats()

    def _check_input_dim(self, input: Tensor) -> None:
        if input.ndim not in self._ranks:
            raise ArgumentError(
                f"{type(self).__name__} needs {' or '.join(map(str, self._ranks))} dimensions, "
                f"and the shape is {tuple(input.shape)}"
            )


class _BatchNorm(_ChannelNorm):
    """Batch normalization of any rank."""

    def forward(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)
        counting = self.training and self.track_running_stats and self.num_batches_tracked is not None
        mean, variance = (
            (self.running_mean, self.running_var) if counting or not self.training else (None, None)
        )
        momentum: Any = self.momentum
        if momentum is None:  # the plain mean of all batches
            momentum = 1 / (self.num_batches_tracked + 1).double() if counting else 0
        from_input = self.training or self.running_mean is None
        result = F.batch_norm(input, mean, variance, self.weight, self.bias, from_input, momentum, self.eps)
        if counting:
            self.num_batches_tracked.add_(1)
        return result


class _InstanceNorm(_ChannelNorm):
    """Instance normalization of any rank."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        *args: Any,
        **keywords: Any,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, *args, **keywords)

    def forward(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)
        batch = input if input.ndim == self._ranks[-1] else input[None]
        tensors = self.running_mean, self.running_var, self.weight, self.bias
        from_input = self.training or not self.track_running_stats
        result = F.instance_norm(batch, *tensors, from_input, self.momentum or 0, self.eps)
        return result if batch is input else result[0]


class BatchNorm1d(_BatchNorm):
    """Normalizes each channel over a batch of vectors or sequences."""

    _ranks = (2, 3)


class BatchNorm2d(_BatchNorm):
    """Normalizes each channel over a batch of images."""

    _ranks = (4,)


class BatchNorm3d(_BatchNorm):
    """Normalizes each channel over a batch of volumes."""

    _ranks = (5,)


class SyncBatchNorm(_BatchNorm):
    """Batch norm of any rank. Training it in more than one process is refused."""

    _ranks = tuple(range(2, 6))

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
        *args: Any,
        **keywords: Any,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, *args, **keywords)

    def forward(self, input: Tensor) -> Tensor:
        if self.training and is_initialized() and get_world_size() > 1:
            raise UnsupportedError(
                "SyncBatchNorm cannot share statistics between processes", help="use BatchNorm or GroupNorm"
            )
        return super().forward(input)

    @classmethod
    def convert_sync_batchnorm(cls, module: Module, process_group: Any = None) -> Module:
        """The module, with each batch norm replaced by one of this class that has the same tensors."""
        if isinstance(module, _BatchNorm):
            converted = cls.__new__(cls)
            vars(converted).update(vars(module))
            return converted
        for name, child in module._modules.items():
            module.add_module(name, cls.convert_sync_batchnorm(child))
        return module


class InstanceNorm1d(_InstanceNorm):
    """Normalizes each channel of each sequence on its own."""

    _ranks = (2, 3)


class InstanceNorm2d(_InstanceNorm):
    """Normalizes each channel of each image on its own."""

    _ranks = (3, 4)


class InstanceNorm3d(_InstanceNorm):
    """Normalizes each channel of each volume on its own."""

    _ranks = (4, 5)
