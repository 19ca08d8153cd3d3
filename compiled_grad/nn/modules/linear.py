"""Linear layers and embeddings."""

from typing import Any, Self

from ...core.options import refuse
from ...core.tensor import Tensor
from ...ir.errors import ArgumentError
from ...ir.types import DType
from ...ops.views import position
from .. import functional as F
from .. import init
from ..parameter import Parameter
from .layer import Layer, new_parameter, reset_uniformly


class Identity(Layer):
    """Returns its input. It takes any arguments, so that it can stand in for another layer."""

    def __init__(self, *args: Any, **keywords: Any) -> None:
        pass

    def forward(self, input: Any) -> Any:
        return input


class Linear(Layer):
    """x @ weight.T + bias."""

    _printed = "in_features= out_features= bias="

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: DType | None = None,
    ) -> None:
        self.in_features, self.out_features = in_features, out_features
        self.weight = new_parameter([out_features, in_features], device, dtype)
        self.bias: Parameter | Any = new_parameter([out_features], device, dtype) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Give the parameters their initial values again."""
        reset_uniformly(self.weight.shape[1], self.weight, self.bias)

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, self.weight, self.bias)


class NonDynamicallyQuantizableLinear(Linear):
    """Scripts name this among their `safe_globals`."""


class Bilinear(Layer):
    """x1 @ weight[i] @ x2 + bias[i], for each output i."""

    _printed = "in1_features= in2_features= out_features= bias="

    def __init__(
        self,
        in1_features: int,
        in2_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: DType | None = None,
    ) -> None:
        self.in1_features, self.in2_features, self.out_features = in1_features, in2_features, out_features
        self.weight = new_parameter([out_features, in1_features, in2_features], device, dtype)
        self.bias: Parameter | Any = new_parameter([out_features], device, dtype) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Give the parameters their initial values again."""
        reset_uniformly(self.weight.shape[1], self.weight, self.bias)

    def forward(self, input1: Tensor, input2: Tensor) -> Tensor:
        return F.bilinear(input1, input2, self.weight, self.bias)


class _Table(Layer):
    """A layer whose weight has a row for each index."""

    _printed = "num_embeddings embedding_dim"

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: Tensor | None = None,
        _freeze: bool = False,
        device: Any = None,
        dtype: DType | None = None,
    ) -> None:
        refuse(sparse=sparse)
        self.num_embeddings, self.embedding_dim = shape = num_embeddings, embedding_dim
        self.padding_idx = None if padding_idx is None else position(padding_idx, num_embeddings, 0)
        self.max_norm, self.norm_type, self.scale_grad_by_freq = max_norm, norm_type, scale_grad_by_freq
        if _weight is not None and _weight.shape != shape:
            raise ArgumentError(f"the weight has shape {tuple(_weight.shape)}, and must have {shape}")
        self.weight = Parameter(
            new_parameter(shape, device, dtype) if _weight is None else _weight, not _freeze
        )
        if _weight is None:
            self.reset_parameters()

    @classmethod
    def from_pretrained(cls, embeddings: Tensor, freeze: bool = True, *args: Any, **keywords: Any) -> Self:
        """An embedding whose rows are given, and by default frozen."""
        keywords |= {"_weight": embeddings, "_freeze": freeze}
        return cls(embeddings.size(0), embeddings.size(-1), *args, **keywords)

    def reset_parameters(self) -> None:
        """Give the parameters their initial values again."""
        init.normal_(self.weight)
        if self.padding_idx is not None:
            self.weight.data[self.padding_idx] = 0


class Embedding(_Table):
    """A learned vector for each integer."""

    def forward(self, input: Tensor) -> Tensor:
        return F.embedding(
            input, self.weight, self.padding_idx, self.max_norm, self.norm_type, self.scale_grad_by_freq
        )


class EmbeddingBag(_Table):
    """The sum, the mean or the maximum of the learned vectors of each bag of integers."""

    _printed = "num_embeddings embedding_dim mode="

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        _weight: Tensor | None = None,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        device: Any = None,
        dtype: DType | None = None,
        _freeze: bool = False,
    ) -> None:
        options = padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse
        super().__init__(num_embeddings, embedding_dim, *options, _weight, _freeze, device, dtype)
        self.mode, self.include_last_offset = mode, include_last_offset

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        options = self.max_norm, self.norm_type, self.scale_grad_by_freq, self.mode, False
        return F.embedding_bag(
            input,
            self.weight,
            offsets,
            *options,
            per_sample_weights,
            self.include_last_offset,
            self.padding_idx,
        )
