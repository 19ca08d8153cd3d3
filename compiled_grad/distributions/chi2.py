from typing import Any

from .distribution import derived
from .gamma import Gamma


class Chi2(Gamma):
    """The sum of `df` squared normal draws."""

    def __init__(self, df: Any, validate_args: bool | None = None) -> None:
        super().__init__(df / 2, 0.5, validate_args)

    df = derived(lambda self: self.concentration * 2)
