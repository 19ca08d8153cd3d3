import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, NoReturn, Self, TypeVar

from ..autograd.modes import no_grad
from ..core.tensor import Size, Tensor, read
from ..ir.eager.checks import require_none
from ..ir.errors import ArgumentError, UnsupportedError
from ..ops.floats import finfo
from .constraints import Constraint, is_dependent
from .utils import logits_to_probs, parameters, probs_to_logits

T = TypeVar("T")


class derived(Generic[T]):
    """A property that is computed on each use, and that an instance may replace by an attribute."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: Any, owner: Any = None) -> T:
        return self if instance is None else self._compute(instance)  # type: ignore[return-value]


class Distribution:
    """A batch of distributions. Unless `validate_args` is False, invalid values raise, compiled or not."""

    has_rsample = False
    has_enumerate_support = False
    arg_constraints: Mapping[str, Constraint] = {}
    support: Any = None
    _validate_args = True

    def __init__(
        self,
        batch_shape: Sequence[Any] = (),
        event_shape: Sequence[Any] = (),
        validate_args: bool | None = None,
    ) -> None:
        self.batch_shape, self.event_shape = Size(batch_shape), Size(event_shape)
        self._validate_args = self._validate_args if validate_args is None else validate_args
        for name, constraint in self.arg_constraints.items() if self._validate_args else ():
            if isinstance(given := vars(self).get(name), Tensor) and not is_dependent(constraint):
                self._require(constraint.check(given), f"a {name} within {constraint}")

    @staticmethod
    def set_default_validate_args(value: bool) -> None:
        """Say whether the distributions that are made from now on check their parameters and values."""
        Distribution._validate_args = bool(value)

    def _require(self, holds: Tensor, what: str) -> None:
        if self._validate_args:
            require_none(~read(holds), f"{type(self).__name__} needs {what}", "value")

    def _validate_sample(self, value: Tensor) -> None:
        if not isinstance(value, Tensor):
            raise ArgumentError(f"{type(self).__name__} takes its values as a tensor")
        if self.event_shape and value.shape[-len(self.event_shape) :] != self.event_shape:
            raise ArgumentError(
                f"values of shape {tuple(value.shape)} do not end in the event's, {tuple(self.event_shape)}"
            )
        if support := self.support:
            self._require(support.check(value), f"values within {support}")

    def _extended_shape(self, sample_shape: Sequence[int] = ()) -> Size:
        return Size((*sample_shape, *self.batch_shape, *self.event_shape))

    def _fractions(self, like: Tensor, sample_shape: Sequence[int]) -> Tensor:
        """Uniform draws that are neither 0 nor 1."""
        return (
            like.new_empty(self._extended_shape(sample_shape)).uniform_().clamp(min=finfo(like.dtype).eps / 4)
        )

    def _lacks(self, what: str) -> NoReturn:
        raise UnsupportedError(f"{type(self).__name__} has no {what}")

    @derived
    def mean(self) -> Tensor:
        """The mean of each element."""
        self._lacks("mean")

    @derived
    def mode(self) -> Tensor:
        """The likeliest value."""
        self._lacks("mode")

    @derived
    def variance(self) -> Tensor:
        """The variance of each element."""
        self._lacks("variance")

    @derived
    def stddev(self) -> Tensor:
        """The standard deviation of each element."""
        return self.variance.sqrt()

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """A draw without history, whose shape is `sample_shape`, the batch's, and the event's."""
        with no_grad():
            return self.rsample(sample_shape)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """A sample that gradients flow through."""
        self._lacks("differentiable samples")

    def sample_n(self, n: int) -> Tensor:
        """`sample((n,))`."""
        return self.sample((n,))

    def log_prob(self, value: Tensor) -> Tensor:
        """The logarithm of the density or the mass at `value`."""
        if self._validate_args:
            self._validate_sample(value)
        return self._log_prob(value)

    def _log_prob(self, value: Tensor) -> Tensor:
        self._lacks("log_prob")

    def cdf(self, value: Tensor) -> Tensor:
        """The probability of a draw below `value`."""
        if self._validate_args:
            self._validate_sample(value)
        return self._cdf(value)

    def _cdf(self, value: Tensor) -> Tensor:
        self._lacks("cdf")

    def icdf(self, value: Tensor) -> Tensor:
        """The point below which a draw falls with the probability `value`."""
        self._lacks("icdf")

    def entropy(self) -> Tensor:
        """The entropy of each distribution of the batch, in nats."""
        self._lacks("entropy")

    def perplexity(self) -> Tensor:
        """The exponential of the entropy."""
        return self.entropy().exp()

    def enumerate_support(self, expand: bool = True) -> Tensor:
        """Every value, along a first dimension. Unless `expand`, the batch's dimensions have size 1."""
        values = self._outcomes()
        values = values.reshape(len(values), *(1,) * len(self.batch_shape), *self.event_shape)
        return values.expand(self._extended_shape([len(values)])) if expand else values

    def _outcomes(self) -> Tensor:
        self._lacks("list of its values")

    def expand(self, batch_shape: Sequence[int]) -> Self:
        """The same distributions in a larger batch, without a copy of their parameters."""
        if not type(self).__init__.__module__.startswith(f"{__package__}."):
            self._lacks("expand of its own")
        result, rank = copy.copy(self), len(self.batch_shape)
        for name, x in vars(self).items():  # each of ours but a temperature starts with the batch's shape
            if isinstance(x, Tensor | Distribution) and name != "temperature":
                shape = x.shape if isinstance(x, Tensor) else x.batch_shape
                setattr(result, name, x.expand((*batch_shape, *shape[rank:])))
        result.batch_shape = Size(batch_shape)
        return result

    def __repr__(self) -> str:
        return f"{type(self).__name__}(batch_shape={tuple(self.batch_shape)})"


class ByQuantiles(Distribution):
    """One whose sample is the `icdf` of a uniform draw."""

    has_rsample = True

    def __init__(self, validate_args: bool | None, *values: Any) -> None:
        """The values are those of `arg_constraints`, in order."""
        vars(self).update(zip(self.arg_constraints, given := parameters(*values)))
        super().__init__(given[0].shape, (), validate_args)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.icdf(self._fractions(getattr(self, next(iter(self.arg_constraints))), sample_shape))


class ByChance(Distribution):
    """One that takes either a probability or its log-odds."""

    def __init__(self, probs: Any, logits: Any, validate_args: bool | None, **others: Any) -> None:
        if (probs is None) == (logits is None):
            raise ArgumentError(f"{type(self).__name__} needs either probs or logits")
        given, *rest = parameters(logits if probs is None else probs, *others.values())
        vars(self).update(zip(["logits" if probs is None else "probs", *others], [given, *rest]))
        super().__init__(given.shape, (), validate_args)
        self.probs = logits_to_probs(given, True) if probs is None else given
        self.logits = given if probs is None else probs_to_logits(given, True)

    param_shape = derived(lambda self: self.probs.shape)
