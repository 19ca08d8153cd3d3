"""The views as copies, such as `permute_copy`."""

from typing import Any

from ..core.tensor import Tensor
from . import splitting, views  # noqa: F401 - they register the methods that are used below
from .convert import clone
from .formats import CONTIGUOUS
from .gate import takes_complex
from .registry import op

_VIEWS = "as_strided diagonal expand narrow permute select squeeze t transpose unfold unsqueeze"
_SPLITS = "split split_with_sizes unbind"


def _register(name: str, view: str) -> None:
    def one(input: Tensor, *args: Any, **keywords: Any) -> Tensor:
        return clone(getattr(input, view)(*args, **keywords), memory_format=CONTIGUOUS)

    def several(input: Tensor, *args: Any, **keywords: Any) -> tuple[Tensor, ...]:
        return tuple(clone(x, memory_format=CONTIGUOUS) for x in getattr(input, view)(*args, **keywords))

    copying = several if name in _SPLITS.split() else one
    copying.__name__ = f"{name}_copy"
    takes_complex(op(method=name == "narrow", doc=f"A contiguous copy of what `{view}` gives.")(copying))


for _name in f"{_VIEWS} {_SPLITS}".split():
    _register(_name, _name)
_register("view", "reshape")
_register("alias", "clone")
