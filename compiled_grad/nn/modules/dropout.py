"""Layers that zero a random part of their input while training, and scale up the rest."""

from ...core.options import require_probability
from .. import functional as F
from .layer import Functional


class _Dropout(Functional):
    """A dropout layer of any kind."""

    _printed = "p= inplace="

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        require_probability("the dropout probability", p)
        super().__init__(p, inplace)


class Dropout(_Dropout, function=F.dropout):
    """Drops each element with probability `p`."""


class Dropout1d(_Dropout, function=F.dropout1d):
    """Drops whole channels of a sequence."""


class Dropout2d(_Dropout, function=F.dropout2d):
    """Drops whole channels of an image."""


class Dropout3d(_Dropout, function=F.dropout3d):
    """Drops whole channels of a volume."""


class AlphaDropout(_Dropout, function=F.alpha_dropout):
    """Dropout that keeps the mean and the variance after `SELU`."""


class FeatureAlphaDropout(_Dropout, function=F.feature_alpha_dropout):
    """`AlphaDropout` of whole channels."""
