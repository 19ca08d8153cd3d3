"""PyTorch-style tensors with views and in-place writes, differentiated and compiled ahead of time by IREE."""

# The public names are in `api`, and load at first use: the command's help must not wait for NumPy.
import sys as _sys
from importlib import import_module as _import
from importlib.util import find_spec as _find
from typing import TYPE_CHECKING, Any

from .moved import Forwarder as _Forwarder

if TYPE_CHECKING:
    from .api import *  # noqa: F403

_sys.meta_path.insert(0, _Forwarder())


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return _import("importlib.metadata").version("compiled-grad")
    if name.isidentifier() and not name.startswith("_") and _find(f"{__name__}.{name}"):
        return _import(f"{__name__}.{name}")
    api = _import(f"{__name__}.api")
    for key in (*api.__all__, *api.FOREACH, "__all__", "print"):
        globals().setdefault(key, getattr(api, key))
    if name not in globals():
        raise _import(f"{__name__}.core.names").unknown_name(__name__, name, api.__all__)
    return globals()[name]


def __dir__() -> list[str]:
    return list(__getattr__("__all__"))
