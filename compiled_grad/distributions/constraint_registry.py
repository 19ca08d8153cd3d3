"""Maps from unconstrained numbers into a constraint's set."""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from ..ir.errors import UnsupportedError
from . import constraints, transforms
from .constraints import Constraint
from .transforms import AffineTransform, ComposeTransform, ExpTransform, IndependentTransform, Transform

__all__ = ["ConstraintRegistry", "biject_to", "transform_to"]
Factory = Callable[[Any], Transform]


def _refuse(constraint: Constraint) -> NoReturn:
    raise UnsupportedError(f"there is no such transform to {constraint}")


class ConstraintRegistry:
    """Called with a constraint, it gives a transform onto that set."""

    def __init__(self, _otherwise: Factory = _refuse) -> None:
        self._factories: dict[Any, Factory] = {}
        self._otherwise, self.__doc__ = _otherwise, _otherwise.__doc__

    def register(self, constraint: Constraint | type[Constraint], factory: Factory | None = None) -> Any:
        """Give a kind of constraint a function that makes its transform. Without one, this is a decorator."""
        if factory is None:
            return partial(self.register, constraint)
        self._factories[_kind(constraint)] = factory
        return factory

    def __call__(self, constraint: Constraint) -> Transform:
        return self._factories.get(_kind(constraint), self._otherwise)(constraint)


def _kind(constraint: Constraint | type[Constraint]) -> Any:
    return constraint if isinstance(constraint, type | constraints._Named) else type(constraint)


def _by_parts(constraint: Constraint, registry: Factory) -> Transform | None:
    match constraint:
        case constraints.independent():
            return IndependentTransform(
                registry(constraint.base_constraint), constraint.reinterpreted_batch_ndims
            )
        case constraints.cat():
            return transforms.CatTransform(
                list(map(registry, constraint.cseq)), constraint.dim, constraint.lengths
            )
        case constraints.stack():
            return transforms.StackTransform(list(map(registry, constraint.cseq)), constraint.dim)
    return None


@ConstraintRegistry
def biject_to(constraint: Constraint) -> Transform:
    """A bijection from real numbers onto the set, as a change of variables needs."""
    match constraint:
        case constraints.real:
            return transforms.identity_transform
        case constraints.simplex:
            return transforms.StickBreakingTransform()
        case constraints.corr_cholesky:
            return transforms.CorrCholeskyTransform()
        case constraints.greater_than():
            return ComposeTransform([ExpTransform(), AffineTransform(constraint.lower_bound, 1)])
        case constraints.less_than():
            return ComposeTransform([ExpTransform(), AffineTransform(constraint.upper_bound, -1)])
        case constraints.interval(lower_bound=low, upper_bound=high, is_discrete=False):
            return ComposeTransform([transforms.SigmoidTransform(), AffineTransform(low, high - low)])
    return _by_parts(constraint, biject_to) or _refuse(constraint)


@ConstraintRegistry
def transform_to(constraint: Constraint) -> Transform:
    """A map from real numbers onto the set, as optimization needs. It need not be one to one."""
    match constraint:
        case constraints.simplex:
            return transforms.SoftmaxTransform()
        case constraints.lower_cholesky:
            return transforms.LowerCholeskyTransform()
        case constraints.positive_definite | constraints.positive_semidefinite:
            return transforms.PositiveDefiniteTransform()
    return _by_parts(constraint, transform_to) or biject_to(constraint)
