"""Distances as layers."""

from .. import functional as F
from .layer import Functional


class CosineSimilarity(Functional, function=F.cosine_similarity, inputs=2):
    """The cosine of the angle between vectors along `dim`."""


class PairwiseDistance(Functional, function=F.pairwise_distance, inputs=2):
    """The p-norm of the difference, along the last dimension."""
