"""Probability distributions, as in `torch.distributions`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ..core.names import unknown_name

if TYPE_CHECKING:
    from .api import *  # noqa: F403
else:

    def __getattr__(name: str) -> Any:
        """Most programs need none of the many files, so they load at first use."""
        api = import_module(f"{__name__}.api")
        globals().update({key: getattr(api, key) for key in (*api.__all__, "__all__")})
        if name not in globals():
            raise unknown_name(__name__, name, api.__all__)
        return globals()[name]
