"""Maps from unconstrained numbers into a constraint's set."""

from ..ir.errors import UnsupportedError
from . import constraints, transforms
from .constraints import Constraint
from .transforms import AffineTransform, ComposeTransform, ExpTransform, IndependentTransform, Transform

__all__ = ["biject_to", "transform_to"]


def biject_to(constraint: Constraint) -> Transform:
    """A bijection from real numbers onto the set, as a change of variables needs."""
    match constraint:
        case constraints.real:
            return transforms.identity_transform
        case constraints.simplex:
            return transforms.StickBreakingTransform()
        case constraints.corr_cholesky:
            return transforms.CorrCholeskyTransform()
        case constraints.independent():
            return IndependentTransform(
                biject_to(constraint.base_constraint), constraint.reinterpreted_batch_ndims
            )
        case constraints.greater_than():
            return ComposeTransform([ExpTransform(), AffineTransform(constraint.lower_bound, 1)])
        case constraints.less_than():
            return ComposeTransform([ExpTransform(), AffineTransform(constraint.upper_bound, -1)])
        case constraints.interval(lower_bound=low, upper_bound=high, is_discrete=False):
            return ComposeTransform([transforms.SigmoidTransform(), AffineTransform(low, high - low)])
    raise UnsupportedError(f"there is no such transform to {constraint}")


def transform_to(constraint: Constraint) -> Transform:
    """A map from real numbers onto the set, as optimization needs. It need not be one to one."""
    match constraint:
        case constraints.simplex:
            return transforms.SoftmaxTransform()
        case constraints.lower_cholesky:
            return transforms.LowerCholeskyTransform()
        case constraints.positive_definite | constraints.positive_semidefinite:
            return transforms.PositiveDefiniteTransform()
        case constraints.independent():
            base = transform_to(constraint.base_constraint)
            return IndependentTransform(base, constraint.reinterpreted_batch_ndims)
    return biject_to(constraint)
