"""Maps between sets, with their inverses and the logarithms of their Jacobians' determinants."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator, Sequence
from typing import Any

from ..core.tensor import Size, Tensor
from ..ir.errors import ArgumentError, UnsupportedError
from ..nn.functional import logsigmoid, pad, softplus
from ..ops.creation import arange, as_tensor
from ..ops.diagonals import tril_indices
from ..ops.floats import finfo
from ..ops.joining import cat, stack
from ..ops.linalg import cholesky
from ..ops.stacking import broadcast_shapes
from . import constraints
from .constraints import Constraint
from .utils import parameters, sum_last

__all__ = [
    "AbsTransform",
    "AffineTransform",
    "CatTransform",
    "ComposeTransform",
    "CorrCholeskyTransform",
    "CumulativeDistributionTransform",
    "ExpTransform",
    "IndependentTransform",
    "LowerCholeskyTransform",
    "PositiveDefiniteTransform",
    "PowerTransform",
    "ReshapeTransform",
    "SigmoidTransform",
    "SoftmaxTransform",
    "SoftplusTransform",
    "StackTransform",
    "StickBreakingTransform",
    "TanhTransform",
    "Transform",
    "identity_transform",
]


class Transform:
    """A subclass has `_call` and `_inverse`. With `cache_size=1`, each undoes the other's last call."""

    bijective = False
    domain: Constraint
    codomain: Constraint

    def __init__(self, cache_size: int = 0) -> None:
        if cache_size not in (0, 1):
            raise ArgumentError(f"cache_size must be 0 or 1, not {cache_size}")
        self._cache_size = cache_size
        self._last: tuple[Any, Any] = None, None

    def __call__(self, x: Tensor) -> Tensor:
        if not self._cache_size:
            return self._call(x)
        if x is not self._last[0]:
            self._last = x, self._call(x)
        return self._last[1]  # type: ignore[no-any-return]

    def _inv_call(self, y: Tensor) -> Tensor:
        if not self._cache_size:
            return self._inverse(y)
        if y is not self._last[1]:
            self._last = self._inverse(y), y
        return self._last[0]  # type: ignore[no-any-return]

    def _call(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def _inverse(self, y: Tensor) -> Tensor:
        raise UnsupportedError(f"{type(self).__name__} has no inverse")

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        """For each event, where `y` is the image of `x`."""
        raise UnsupportedError(f"{type(self).__name__} has no determinant")

    @property
    def inv(self) -> Transform:
        """The inverse transform."""
        return _Inverse(self)

    @property
    def event_dim(self) -> int:
        """How many of the last dimensions make an event, if that is the same on both sides."""
        if self.domain.event_dim != self.codomain.event_dim:
            raise ArgumentError("use domain.event_dim or codomain.event_dim, which differ")
        return self.domain.event_dim

    @property
    def sign(self) -> Any:
        """Of a monotone transform, 1 if it rises and -1 if it falls."""
        raise UnsupportedError(f"{type(self).__name__} is not monotone")

    def with_cache(self, cache_size: int = 1) -> Transform:
        """The same transform, with that cache."""
        result = copy.copy(self)
        Transform.__init__(result, cache_size)
        return result

    def forward_shape(self, shape: Sequence[int]) -> Sequence[int]:
        """That of the image of a tensor of this shape."""
        return shape

    def inverse_shape(self, shape: Sequence[int]) -> Sequence[int]:
        """The same for the inverse."""
        return shape

    def _parameters(self) -> list[Any]:
        return [
            x for name, x in vars(self).items() if name not in ("_cache_size", "_last", "domain", "codomain")
        ]

    def __eq__(self, other: object) -> bool:
        """Tensors count as equal only if they are the same."""
        if (
            not isinstance(other, Transform)
            or type(self) is not type(other)
            or type(self).__module__ != __name__
        ):
            return self is other
        pairs = zip(self._parameters(), other._parameters())
        return all(x is y or not (isinstance(x, Tensor) or isinstance(y, Tensor) or x != y) for x, y in pairs)

    def __hash__(self) -> int:
        return hash(type(self))

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


class _Inverse(Transform):
    """Another transform, backwards."""

    def __init__(self, forward: Transform) -> None:
        super().__init__()
        self._forward, self.bijective = forward, forward.bijective
        self.domain, self.codomain = forward.codomain, forward.domain

    inv = property(lambda self: self._forward)
    sign = property(lambda self: self._forward.sign)

    def _call(self, x: Tensor) -> Tensor:
        return self._forward._inv_call(x)

    def _inverse(self, y: Tensor) -> Tensor:
        return self._forward(y)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return -self._forward.log_abs_det_jacobian(y, x)

    def forward_shape(self, shape: Sequence[int]) -> Sequence[int]:
        return self._forward.inverse_shape(shape)

    def inverse_shape(self, shape: Sequence[int]) -> Sequence[int]:
        return self._forward.forward_shape(shape)


def _widened(constraint: Constraint, event_dim: int) -> Constraint:
    extra = event_dim - constraint.event_dim
    return constraints.independent(constraint, extra) if extra > 0 else constraint


class ComposeTransform(Transform):
    """Several transforms, from the first to the last."""

    def __init__(self, parts: Sequence[Transform], cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.parts = [part.with_cache(cache_size) if cache_size else part for part in parts]
        self.bijective, rank, growth = all(part.bijective for part in parts), 0, 0
        for part in parts:
            rank = max(rank, part.domain.event_dim - growth)
            growth += part.codomain.event_dim - part.domain.event_dim
        self.domain = _widened(parts[0].domain if parts else constraints.real, rank)
        self.codomain = _widened(parts[-1].codomain if parts else constraints.real, rank + growth)

    sign = property(lambda self: math.prod(part.sign for part in self.parts), doc=Transform.sign.__doc__)

    def _call(self, x: Tensor) -> Tensor:
        for part in self.parts:
            x = part(x)
        return x

    def _inverse(self, y: Tensor) -> Tensor:
        for part in reversed(self.parts):
            y = part.inv(y)
        return y

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        rank = self.domain.event_dim
        total = x.new_zeros(x.shape[: x.ndim - rank])
        for number, part in enumerate(self.parts, 1):
            image = y if number == len(self.parts) else part(x)
            total = total + sum_last(part.log_abs_det_jacobian(x, image), rank - part.domain.event_dim)
            x, rank = image, rank + part.codomain.event_dim - part.domain.event_dim
        return total

    def forward_shape(self, shape: Sequence[int]) -> Sequence[int]:
        for part in self.parts:
            shape = part.forward_shape(shape)
        return shape

    def inverse_shape(self, shape: Sequence[int]) -> Sequence[int]:
        for part in reversed(self.parts):
            shape = part.inverse_shape(shape)
        return shape


identity_transform = ComposeTransform([])
identity_transform.__doc__ = "`y = x`."


class IndependentTransform(ComposeTransform):
    """Takes more of the last dimensions as one event."""

    def __init__(
        self, base_transform: Transform, reinterpreted_batch_ndims: int, cache_size: int = 0
    ) -> None:
        super().__init__([base_transform], cache_size)
        self.base_transform, self.reinterpreted_batch_ndims = self.parts[0], reinterpreted_batch_ndims
        self.domain = constraints.independent(self.domain, reinterpreted_batch_ndims)
        self.codomain = constraints.independent(self.codomain, reinterpreted_batch_ndims)


class CatTransform(Transform):
    """One transform of single elements for each stretch along a dimension."""

    def __init__(
        self,
        tseq: Sequence[Transform],
        dim: int = 0,
        lengths: Sequence[int] | None = None,
        cache_size: int = 0,
    ) -> None:
        if any(x.domain.event_dim or x.codomain.event_dim for x in tseq):
            raise UnsupportedError(f"{type(self).__name__} takes only transforms of single elements")
        super().__init__(cache_size)
        self.transforms, self.dim, self.lengths = list(tseq), dim, list(lengths or [1] * len(tseq))
        self.bijective = all(x.bijective for x in tseq)
        self.domain = constraints.cat([x.domain for x in tseq], dim, lengths)
        self.codomain = constraints.cat([x.codomain for x in tseq], dim, lengths)

    def _parts(self, *tensors: Tensor) -> Iterator[Any]:
        return zip(self.transforms, *(x.split(self.lengths, self.dim) for x in tensors), strict=True)

    def _joined(self, parts: Iterator[Tensor]) -> Tensor:
        return cat(list(parts), self.dim)

    def _call(self, x: Tensor) -> Tensor:
        return self._joined(transform(part) for transform, part in self._parts(x))

    def _inverse(self, y: Tensor) -> Tensor:
        return self._joined(transform.inv(part) for transform, part in self._parts(y))

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return self._joined(transform.log_abs_det_jacobian(*pair) for transform, *pair in self._parts(x, y))


class StackTransform(CatTransform):
    """The same for each slice along a dimension."""

    def __init__(self, tseq: Sequence[Transform], dim: int = 0, cache_size: int = 0) -> None:
        super().__init__(tseq, dim, None, cache_size)
        self.domain = constraints.stack([x.domain for x in tseq], dim)
        self.codomain = constraints.stack([x.codomain for x in tseq], dim)

    def _parts(self, *tensors: Tensor) -> Iterator[Any]:
        return zip(self.transforms, *(x.unbind(self.dim) for x in tensors), strict=True)

    def _joined(self, parts: Iterator[Tensor]) -> Tensor:
        return stack(list(parts), self.dim)


class ReshapeTransform(Transform):
    """Gives the last dimensions another shape."""

    bijective = True

    def __init__(self, in_shape: Sequence[int], out_shape: Sequence[int], cache_size: int = 0) -> None:
        if math.prod(in_shape) != math.prod(out_shape):
            raise ArgumentError(f"shapes {tuple(in_shape)} and {tuple(out_shape)} differ in their sizes")
        super().__init__(cache_size)
        self.in_shape, self.out_shape = Size(in_shape), Size(out_shape)
        self.domain, self.codomain = (_widened(constraints.real, len(x)) for x in (in_shape, out_shape))

    def _call(self, x: Tensor) -> Tensor:
        return x.reshape(self.forward_shape(x.shape))

    def _inverse(self, y: Tensor) -> Tensor:
        return y.reshape(self.inverse_shape(y.shape))

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return x.new_zeros(_replaced(x.shape, self.in_shape, ()))

    def forward_shape(self, shape: Sequence[int]) -> Sequence[int]:
        return _replaced(shape, self.in_shape, self.out_shape)

    def inverse_shape(self, shape: Sequence[int]) -> Sequence[int]:
        return _replaced(shape, self.out_shape, self.in_shape)


def _replaced(shape: Sequence[int], end: Sequence[int], other: Sequence[int]) -> Size:
    if tuple(shape[max(len(shape) - len(end), 0) :]) != tuple(end):
        raise ArgumentError(f"shape {tuple(shape)} does not end in {tuple(end)}")
    return Size((*shape[: len(shape) - len(end)], *other))


class _Rising(Transform):
    """A rising map of the real numbers."""

    bijective, domain = True, constraints.real
    sign = property(lambda self: 1, doc=Transform.sign.__doc__)


class ExpTransform(_Rising):
    """`y = exp(x)`."""

    codomain = constraints.positive

    def _call(self, x: Tensor) -> Tensor:
        return x.exp()

    def _inverse(self, y: Tensor) -> Tensor:
        return y.log()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return x


def _inside(y: Tensor) -> Tensor:
    """Strictly between 0 and 1."""
    return y.clamp(finfo(y.dtype).tiny, 1 - finfo(y.dtype).eps)


class SigmoidTransform(_Rising):
    """`y = sigmoid(x)`."""

    codomain = constraints.unit_interval

    def _call(self, x: Tensor) -> Tensor:
        return _inside(x.sigmoid())

    def _inverse(self, y: Tensor) -> Tensor:
        return _inside(y).logit()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return logsigmoid(x) + logsigmoid(-x)


class SoftplusTransform(_Rising):
    """`y = log(1 + exp(x))`."""

    codomain = constraints.positive

    def _call(self, x: Tensor) -> Tensor:
        return softplus(x)

    def _inverse(self, y: Tensor) -> Tensor:
        return y + (-(-y).expm1()).log()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return logsigmoid(x)


class TanhTransform(_Rising):
    """`y = tanh(x)`. Where that rounds to 1, only `cache_size=1` can undo it."""

    codomain = constraints.interval(-1.0, 1.0)

    def _call(self, x: Tensor) -> Tensor:
        return x.tanh()

    def _inverse(self, y: Tensor) -> Tensor:
        return y.atanh()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return logsigmoid(2 * x) + logsigmoid(-2 * x) + math.log(4)


class CumulativeDistributionTransform(_Rising):
    """`y = distribution.cdf(x)`."""

    codomain = constraints.unit_interval

    def __init__(self, distribution: Any, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.distribution, self.domain = distribution, distribution.support

    def _call(self, x: Tensor) -> Tensor:
        return self.distribution.cdf(x)  # type: ignore[no-any-return]

    def _inverse(self, y: Tensor) -> Tensor:
        return self.distribution.icdf(y)  # type: ignore[no-any-return]

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return self.distribution.log_prob(x)  # type: ignore[no-any-return]


class _Broadcasting(Transform):
    """A bijection of each element, whose parameters may be tensors."""

    bijective = True

    def forward_shape(self, shape: Sequence[int]) -> Sequence[int]:
        return broadcast_shapes(shape, *(x.shape for x in self._parameters() if isinstance(x, Tensor)))

    inverse_shape = forward_shape


class PowerTransform(_Broadcasting):
    """`y = x ** exponent`."""

    domain = codomain = constraints.positive
    sign = property(lambda self: self.exponent.sign(), doc=Transform.sign.__doc__)

    def __init__(self, exponent: Any, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        (self.exponent,) = parameters(exponent)

    def _call(self, x: Tensor) -> Tensor:
        return x**self.exponent

    def _inverse(self, y: Tensor) -> Tensor:
        return y ** (1 / self.exponent)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return (self.exponent * y / x).abs().log()


class AffineTransform(_Broadcasting):
    """`y = loc + scale * x`."""

    sign = property(lambda self: (self.scale > 0) * 1 - (self.scale < 0) * 1, doc=Transform.sign.__doc__)

    def __init__(self, loc: Any, scale: Any, event_dim: int = 0, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.loc, self.scale, self._event_dim = loc, scale, event_dim
        self.domain = self.codomain = _widened(constraints.real, event_dim)

    def _call(self, x: Tensor) -> Tensor:
        return self.loc + self.scale * x  # type: ignore[no-any-return]

    def _inverse(self, y: Tensor) -> Tensor:
        return (y - self.loc) / self.scale  # type: ignore[no-any-return]

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        stretch = as_tensor(self.scale, y.dtype).abs().log()
        return sum_last(stretch.expand(self.forward_shape(x.shape)), self._event_dim)


class AbsTransform(Transform):
    """`y = abs(x)`, which is no bijection."""

    domain, codomain = constraints.real, constraints.positive

    def _call(self, x: Tensor) -> Tensor:
        return x.abs()

    def _inverse(self, y: Tensor) -> Tensor:
        return y


class SoftmaxTransform(Transform):
    """`y = softmax(x)`, which is no bijection."""

    domain, codomain = constraints.real_vector, constraints.simplex

    def _call(self, x: Tensor) -> Tensor:
        return x.softmax(-1)

    def _inverse(self, y: Tensor) -> Tensor:
        return y.log()


class StickBreakingTransform(Transform):
    """From vectors to probabilities of one class more. Each sigmoid takes its share of the rest."""

    bijective, domain, codomain = True, constraints.real_vector, constraints.simplex

    def _call(self, x: Tensor) -> Tensor:
        shares = _inside((x - _even_split(x)).sigmoid())
        return pad(shares, (0, 1), value=1) * pad((1 - shares).cumprod(-1), (1, 0), value=1)

    def _inverse(self, y: Tensor) -> Tensor:
        left = y.flip(-1).cumsum(-1).flip(-1)[..., 1:].clamp(min=finfo(y.dtype).tiny)
        return y[..., :-1].log() - left.log() + _even_split(left)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return (logsigmoid(_even_split(x) - x) + y[..., :-1].log()).sum(-1)

    def forward_shape(self, shape: Sequence[int]) -> Sequence[int]:
        return Size((*shape[:-1], shape[-1] + 1))

    def inverse_shape(self, shape: Sequence[int]) -> Sequence[int]:
        return Size((*shape[:-1], shape[-1] - 1))


def _even_split(x: Tensor) -> Tensor:
    """The offsets with which zeros give all classes the same."""
    return (x.shape[-1] - arange(x.shape[-1], dtype=x.dtype)).log()


class CorrCholeskyTransform(Transform):
    """From vectors to the Cholesky factors of correlation matrices, by breaking a stick in each row."""

    bijective, domain, codomain = True, constraints.real_vector, constraints.corr_cholesky

    def _call(self, x: Tensor) -> Tensor:
        shares, most = x.new_zeros(self.forward_shape(x.shape)), 1 - finfo(x.dtype).eps
        shares[..., *_below(shares)] = x.tanh().clamp(-most, most)
        left = pad((1 - shares.square()).sqrt().cumprod(-1), (1, -1), value=1)
        return (shares + x.new_ones(shares.shape[-1]).diag()) * left

    def _inverse(self, y: Tensor) -> Tensor:
        return (y[..., *_below(y)] / _left(y).sqrt()).atanh()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return (TanhTransform().log_abs_det_jacobian(x, y) + _left(y).log() / 2).sum(-1)

    def forward_shape(self, shape: Sequence[int]) -> Sequence[int]:
        size = (1 + math.isqrt(1 + 8 * shape[-1])) // 2
        return _replaced(shape, [math.comb(size, 2)], (size, size))

    def inverse_shape(self, shape: Sequence[int]) -> Sequence[int]:
        return _replaced(shape, [shape[-1]] * 2, [math.comb(shape[-1], 2)])


def _below(matrix: Tensor) -> Sequence[Tensor]:
    return tril_indices(matrix.shape[-1], matrix.shape[-1], -1).unbind()


def _left(factor: Tensor) -> Tensor:
    """What remains of its row's squared length, before each element below the diagonal."""
    return 1 - pad(factor.square().cumsum(-1), (1, -1))[..., *_below(factor)]


class LowerCholeskyTransform(Transform):
    """From matrices to their lower triangles, with the exponential of the diagonal."""

    domain, codomain = _widened(constraints.real, 2), constraints.lower_cholesky

    def _call(self, x: Tensor) -> Tensor:
        return x.tril(-1) + x.diagonal(0, -2, -1).exp().diag_embed()

    def _inverse(self, y: Tensor) -> Tensor:
        return y.tril(-1) + y.diagonal(0, -2, -1).log().diag_embed()


class PositiveDefiniteTransform(LowerCholeskyTransform):
    """From matrices to the product of that triangle and its transpose."""

    codomain = constraints.positive_definite

    def _call(self, x: Tensor) -> Tensor:
        factor = super()._call(x)
        return factor @ factor.mT

    def _inverse(self, y: Tensor) -> Tensor:
        return super()._inverse(cholesky(y))
