"""Losses over classes that hold the last layer's weights."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...core.tensor import Tensor
from ...ir.errors import ArgumentError, ProgramError
from ...ir.types import DType
from ...ops.extremes import argmax
from ...ops.joining import cat
from .. import functional as F
from .container import ModuleList, Sequential
from .layer import Layer
from .linear import Linear


class ASMoutput(NamedTuple):
    """The log-probability of each target, and the loss."""

    output: Tensor
    loss: Tensor


class AdaptiveLogSoftmaxWithLoss(Layer):
    """A softmax over the frequent classes and some clusters, each of which has a smaller one of its own."""

    def __init__(
        self,
        in_features: int,
        n_classes: int,
        cutoffs: Sequence[int],
        div_value: float = 4.0,
        head_bias: bool = False,
        device: Any = None,
        dtype: DType | None = None,
    ) -> None:
        self.in_features, self.n_classes, self.cutoffs = in_features, n_classes, [*cutoffs, n_classes]
        self.div_value, self.head_bias = div_value, head_bias
        self.shortlist_size, *sizes = (end - start for start, end in itertools.pairwise([0, *self.cutoffs]))
        if not sizes or min(self.shortlist_size, *sizes) < 1:
            raise ArgumentError(f"cutoffs must rise from over 0 to under {n_classes}, and are {cutoffs}")
        self.n_clusters, self.head_size = len(sizes), self.shortlist_size + len(sizes)
        self.head = Linear(in_features, self.head_size, head_bias, device, dtype)
        self.tail = ModuleList()
        for number, size in enumerate(sizes, 1):
            widths = itertools.pairwise([in_features, int(in_features // div_value**number), size])
            self.tail.append(Sequential(*(Linear(*pair, False, device, dtype) for pair in widths)))

    def reset_parameters(self) -> None:
        """Give the parameters their initial values again."""
        for layer in (self.head, *itertools.chain(*self.tail)):
            layer.reset_parameters()

    def log_prob(self, input: Tensor) -> Tensor:
        """The log-probability of every class."""
        frequent, *clusters = (
            self.head(input).log_softmax(-1).split([self.shortlist_size] + [1] * self.n_clusters, -1)
        )
        return cat([frequent, *(tail(input).log_softmax(-1) + x for tail, x in zip(self.tail, clusters))], -1)

    def predict(self, input: Tensor) -> Tensor:
        """The likeliest class."""
        return argmax(self.log_prob(input), -1)

    def forward(self, input_: Tensor, target_: Tensor) -> ASMoutput:
        """The targets' log-probabilities, and the loss. All clusters are computed, for fixed shapes."""
        if target_.shape != input_.shape[:-1]:
            raise ProgramError(f"{tuple(target_.shape)} targets do not fit an input of {tuple(input_.shape)}")
        output = self.log_prob(input_).gather(-1, target_[..., None])[..., 0]
        return ASMoutput(output, -output.mean())


class LinearCrossEntropyLoss(Layer):
    """A `Linear` layer, and the cross entropy of its logits."""

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        out_features: tuple[int, ...] = (),
        bias: bool = False,
        device: Any = None,
        dtype: DType | None = None,
        reduction: str = "mean",
        weight: Tensor | None = None,
        ignore_index: int | None = None,
        label_smoothing: float = 0.0,
        options: Any = None,
    ) -> None:
        self.num_classes, self.out_features, self.reduction = num_classes, out_features, reduction
        self.ignore_index, self.label_smoothing = ignore_index, label_smoothing
        self.register_buffer("weight", weight)
        self.linear = Linear(in_features, num_classes * math.prod(out_features), bias, device, dtype)

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return F.linear_cross_entropy(
            input,
            self.linear.weight.unflatten(0, (self.num_classes, *self.out_features)),
            target,
            linear_bias=self.linear.bias,
            weight=self.weight,
            reduction=self.reduction,
            ignore_index=self.ignore_index,
            label_smoothing=self.label_smoothing,
        )
