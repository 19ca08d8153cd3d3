"""PyTorch-style tensors with views and in-place writes, differentiated and compiled ahead of time by IREE."""

# The public names are in `api`, and load at first use: the command's help must not wait for NumPy.
import sys as _sys
from importlib import import_module as _import
from importlib.util import find_spec as _find
from typing import TYPE_CHECKING, Any

from .companions import support_einops as _support_einops
from .moved import Forwarder as _Forwarder
from .moved import Unlinked as _Unlinked

_sys.meta_path[:0] = _Forwarder(), _Unlinked()
_support_einops()


def _load(name: str) -> Any:
    if name == "__version__":
        return _import("importlib.metadata").version("compiled-grad")
    if name.isidentifier() and not name.startswith("_") and _find(f"{__name__}.{name}"):
        return _import(f"{__name__}.{name}")
    api = _import(f"{__name__}.api")
    for key in (*api.__all__, *api.FOREACH, "__all__", "print", "_assert", "_assert_async", "_check"):
        globals().setdefault(key, getattr(api, key))
    if name not in globals():
        raise _import(f"{__name__}.core.names").unknown_name(__name__, name, api.__all__)
    return globals()[name]


def __dir__() -> list[str]:
    return list(_load("__all__"))


if TYPE_CHECKING:
    from . import ir as ir
    from . import random as random
    from .api import *  # noqa: F403
    from .api import print as print
    from .stubs.constants import *  # noqa: F403
    from .stubs.functions import *  # noqa: F403

    __version__: str
else:  # or a checker would take a misspelt name for one that loads later
    __getattr__ = _load
