"""Losses as layers."""

from typing import Any

from .. import functional as F
from ..functional.losses import modern_arguments
from .layer import Functional


class _Loss(Functional):
    """A layer that calls a loss function."""

    def __init_subclass__(cls, function: Any = None, inputs: int = 2) -> None:
        super().__init_subclass__(function, inputs)

    def __init__(self, *args: Any, **keywords: Any) -> None:
        args, keywords = modern_arguments(self._signature, args, keywords)
        super().__init__(*args, **keywords)


class MSELoss(_Loss, function=F.mse_loss):
    """The squared error."""


class L1Loss(_Loss, function=F.l1_loss):
    """The absolute error."""


class HuberLoss(_Loss, function=F.huber_loss):
    """Half the squared error up to `delta`, and linear beyond."""


class SmoothL1Loss(_Loss, function=F.smooth_l1_loss):
    """The absolute error, rounded off within `beta` of 0."""


class CrossEntropyLoss(_Loss, function=F.cross_entropy):
    """The cross entropy of logits against classes or probabilities."""


class CTCLoss(Functional, function=F.ctc_loss, inputs=4):
    """The loss of connectionist temporal classification."""


class NLLLoss(_Loss, function=F.nll_loss):
    """The negated log-probability of the target class."""


class BCELoss(_Loss, function=F.binary_cross_entropy):
    """The cross entropy of probabilities of yes or no."""


class BCEWithLogitsLoss(_Loss, function=F.binary_cross_entropy_with_logits):
    """The cross entropy of logits of yes or no."""


class MultiLabelSoftMarginLoss(_Loss, function=F.multilabel_soft_margin_loss):
    """The binary cross entropy of logits, averaged over the labels."""


class SoftMarginLoss(_Loss, function=F.soft_margin_loss):
    """The logistic loss against targets of 1 or -1."""


class KLDivLoss(_Loss, function=F.kl_div):
    """The Kullback-Leibler divergence of the target from log-probabilities."""


class PoissonNLLLoss(_Loss, function=F.poisson_nll_loss):
    """The negated log-likelihood of counts."""


class GaussianNLLLoss(_Loss, function=F.gaussian_nll_loss, inputs=3):
    """The negated log-likelihood under a mean and a variance."""


class HingeEmbeddingLoss(_Loss, function=F.hinge_embedding_loss):
    """A distance if the target is 1, and what it lacks of `margin` if -1."""


class MarginRankingLoss(_Loss, function=F.margin_ranking_loss, inputs=3):
    """What the lead of the input that should rank higher lacks of `margin`."""


class CosineEmbeddingLoss(_Loss, function=F.cosine_embedding_loss, inputs=3):
    """Pulls pairs with target 1 into one direction, and those with -1 apart."""


class TripletMarginLoss(_Loss, function=F.triplet_margin_loss, inputs=3):
    """Keeps an anchor nearer to its positive than to its negative, by `margin`."""


class TripletMarginWithDistanceLoss(_Loss, function=F.triplet_margin_with_distance_loss, inputs=3):
    """`TripletMarginLoss` with any distance."""


class MultiMarginLoss(_Loss, function=F.multi_margin_loss):
    """What the target's lead over each other class lacks of `margin`."""


class MultiLabelMarginLoss(_Loss, function=F.multilabel_margin_loss):
    """`MultiMarginLoss` for several targets."""


class NLLLoss2d(NLLLoss):
    """An older name of `NLLLoss`."""
