"""The sets in which parameters and samples lie."""

from collections.abc import Callable, Sequence
from typing import Any

from ..core.tensor import Tensor
from ..ir.errors import ArgumentError
from ..ops import joining
from ..ops.decompositions import eigvalsh
from ..ops.floats import finfo
from ..ops.linalg import cholesky_ex

__all__ = [
    "Constraint",
    "MixtureSameFamilyConstraint",
    "boolean",
    "cat",
    "corr_cholesky",
    "dependent",
    "dependent_property",
    "greater_than",
    "greater_than_eq",
    "half_open_interval",
    "independent",
    "integer_interval",
    "interval",
    "is_dependent",
    "less_than",
    "lower_cholesky",
    "lower_triangular",
    "multinomial",
    "nonnegative",
    "nonnegative_integer",
    "one_hot",
    "positive",
    "positive_definite",
    "positive_integer",
    "positive_semidefinite",
    "real",
    "real_vector",
    "simplex",
    "square",
    "stack",
    "symmetric",
    "unit_interval",
]
Bound = Tensor | float


class Constraint:
    """A set of events, each of which takes the last `event_dim` dimensions."""

    is_discrete = False
    event_dim = 0

    def check(self, value: Tensor) -> Tensor:
        """Whether each event is in the set."""
        raise NotImplementedError

    def __repr__(self) -> str:
        shown = (f"{name}={x}" for name, x in vars(self).items() if isinstance(x, int | float | Constraint))
        return f"{type(self).__name__}({', '.join(shown)})"


class _Named(Constraint):
    """One that has no parameters."""

    def __init__(
        self, name: str, event_dim: int, test: Callable[[Tensor], Tensor], is_discrete: bool = False
    ) -> None:
        self._name, self._test, self.event_dim, self.is_discrete = name, test, event_dim, is_discrete

    def check(self, value: Tensor) -> Tensor:
        if value.ndim < self.event_dim:
            raise ArgumentError(
                f"{self} needs {self.event_dim} dimensions, and the shape is {tuple(value.shape)}"
            )
        return self._test(value)

    def __reduce__(self) -> str:
        return self._name

    def __repr__(self) -> str:
        return self._name


class _Dependent(Constraint):
    """One that cannot be checked."""

    def __init__(self, *, is_discrete: bool = False, event_dim: int = 0) -> None:
        self.is_discrete, self.event_dim = is_discrete, event_dim

    def __call__(self, **traits: Any) -> Any:
        return _Dependent(**traits)

    def check(self, value: Tensor) -> Tensor:
        raise ArgumentError("a dependent constraint cannot be checked")


class dependent_property(property, _Dependent):
    """A property that counts as a dependent constraint on the class. With keywords it makes the decorator."""

    def __init__(self, fn: Callable[[Any], Constraint] | None = None, **traits: Any) -> None:
        property.__init__(self, fn)
        _Dependent.__init__(self, **traits)

    def __call__(self, fn: Callable[[Any], Constraint]) -> Any:  # type: ignore[override]
        return dependent_property(fn, is_discrete=self.is_discrete, event_dim=self.event_dim)


def is_dependent(constraint: Any) -> bool:
    """Whether it follows from other parameters."""
    return isinstance(constraint, _Dependent)


class greater_than(Constraint):
    """The numbers above a bound."""

    def __init__(self, lower_bound: Bound) -> None:
        self.lower_bound = lower_bound

    def check(self, value: Tensor) -> Tensor:
        return value > self.lower_bound


class greater_than_eq(greater_than):
    """The numbers from a bound up."""

    def check(self, value: Tensor) -> Tensor:
        return value >= self.lower_bound


class less_than(Constraint):
    """The numbers below a bound."""

    def __init__(self, upper_bound: Bound) -> None:
        self.upper_bound = upper_bound

    def check(self, value: Tensor) -> Tensor:
        return value < self.upper_bound


class interval(Constraint):
    """The numbers from one bound to another, both included."""

    def __init__(self, lower_bound: Bound, upper_bound: Bound) -> None:
        self.lower_bound, self.upper_bound = lower_bound, upper_bound

    def check(self, value: Tensor) -> Tensor:
        return (value >= self.lower_bound) & (value <= self.upper_bound)


class half_open_interval(interval):
    """The same without the upper bound."""

    def check(self, value: Tensor) -> Tensor:
        return (value >= self.lower_bound) & (value < self.upper_bound)


class integer_interval(interval):
    """The whole numbers from one bound to another, both included."""

    is_discrete = True

    def check(self, value: Tensor) -> Tensor:
        return super().check(value) & (value % 1 == 0)


class multinomial(Constraint):
    """Vectors of counts whose sum is at most a bound."""

    is_discrete, event_dim = True, 1

    def __init__(self, upper_bound: Bound) -> None:
        self.upper_bound = upper_bound

    def check(self, value: Tensor) -> Tensor:
        return (value >= 0).all(-1) & (value.sum(-1) <= self.upper_bound)


class independent(Constraint):
    """Takes more of the last dimensions as one event."""

    def __init__(self, base_constraint: Constraint, reinterpreted_batch_ndims: int) -> None:
        self.base_constraint, self.reinterpreted_batch_ndims = base_constraint, reinterpreted_batch_ndims
        self.is_discrete = base_constraint.is_discrete
        self.event_dim = base_constraint.event_dim + reinterpreted_batch_ndims

    def check(self, value: Tensor) -> Tensor:
        holds = self.base_constraint.check(value)
        return (
            holds.flatten(-self.reinterpreted_batch_ndims).all(-1)
            if self.reinterpreted_batch_ndims
            else holds
        )


class MixtureSameFamilyConstraint(Constraint):
    """What lies in the set of every component, along the last dimension of their batch."""

    def __init__(self, base_constraint: Constraint) -> None:
        self.base_constraint = base_constraint
        self.is_discrete, self.event_dim = base_constraint.is_discrete, base_constraint.event_dim

    def check(self, value: Tensor) -> Tensor:
        if (batch := value.ndim - self.event_dim) < 0:
            raise ArgumentError(
                f"{self} needs {self.event_dim} dimensions, and the shape is {tuple(value.shape)}"
            )
        return self.base_constraint.check(value.unsqueeze(batch)).flatten(batch).all(-1)


class cat(Constraint):
    """One constraint for each stretch along a dimension."""

    def __init__(
        self, cseq: Sequence[Constraint], dim: int = 0, lengths: Sequence[int] | None = None
    ) -> None:
        self.cseq, self.dim, self.lengths = list(cseq), dim, list(lengths or [1] * len(cseq))
        self.is_discrete, self.event_dim = any(x.is_discrete for x in cseq), max(x.event_dim for x in cseq)

    def check(self, value: Tensor) -> Tensor:
        parts = zip(self.cseq, value.split(self.lengths, self.dim), strict=True)
        return joining.cat([constraint.check(part) for constraint, part in parts], self.dim)


class stack(Constraint):
    """One constraint for each slice along a dimension."""

    def __init__(self, cseq: Sequence[Constraint], dim: int = 0) -> None:
        self.cseq, self.dim = list(cseq), dim
        self.is_discrete, self.event_dim = any(x.is_discrete for x in cseq), max(x.event_dim for x in cseq)

    def check(self, value: Tensor) -> Tensor:
        parts = zip(self.cseq, value.unbind(self.dim), strict=True)
        return joining.stack([constraint.check(part) for constraint, part in parts], self.dim)


def _is_square(x: Tensor) -> Tensor:
    return x.new_full(x.shape[:-2], x.shape[-1] == x.shape[-2]).bool()


def _is_symmetric(x: Tensor) -> Tensor:
    return x.isclose(x.mT, atol=1e-6).all(-1).all(-1) if x.shape[-1] == x.shape[-2] else _is_square(x)


def _is_factor(x: Tensor) -> Tensor:
    return lower_triangular.check(x) & (x.diagonal(0, -2, -1) > 0).all(-1)


def _has_unit_rows(x: Tensor) -> Tensor:
    return ((x.detach().norm(dim=-1) - 1).abs() <= 10 * x.shape[-1] * finfo(x.dtype).eps).all(-1)


dependent = _Dependent()
dependent.__doc__ = (
    "Stands for a constraint that follows from other parameters. A call gives it an `event_dim`."
)
boolean = _Named("boolean", 0, lambda x: (x == 0) | (x == 1), is_discrete=True)
one_hot = _Named("one_hot", 1, lambda x: boolean.check(x).all(-1) & (x.sum(-1) == 1), is_discrete=True)
nonnegative_integer, positive_integer = (integer_interval(least, float("inf")) for least in (0, 1))
real = _Named("real", 0, lambda x: x == x)
real_vector = independent(real, 1)
positive, nonnegative, unit_interval = greater_than(0.0), greater_than_eq(0.0), interval(0.0, 1.0)
simplex = _Named("simplex", 1, lambda x: (x >= 0).all(-1) & ((x.sum(-1) - 1).abs() < 1e-6))
square, symmetric = _Named("square", 2, _is_square), _Named("symmetric", 2, _is_symmetric)
lower_triangular = _Named("lower_triangular", 2, lambda x: (x == x.tril()).all(-1).all(-1))
lower_cholesky = _Named("lower_cholesky", 2, _is_factor)
corr_cholesky = _Named("corr_cholesky", 2, lambda x: _is_factor(x) & _has_unit_rows(x))
positive_definite = _Named("positive_definite", 2, lambda x: _is_symmetric(x) & (cholesky_ex(x).info == 0))
positive_semidefinite = _Named(
    "positive_semidefinite", 2, lambda x: _is_symmetric(x) & (eigvalsh(x) >= 0).all(-1)
)
