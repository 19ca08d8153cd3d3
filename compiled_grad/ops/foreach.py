"""`_foreach_add` and its kin: an op on each tensor of a list. A compiled function fuses them anyway."""

from collections.abc import Callable
from typing import Any

from ..core.tensor import Tensor
from ..ir.errors import ProgramError
from ..ir.types import DType
from .registry import FUNCTIONS, in_place

_ALSO_IN_PLACE = """
abs acos add addcdiv addcmul asin atan ceil clamp_max clamp_min cos cosh div erf erfc exp expm1 floor frac
lerp lgamma log log10 log1p log2 mul neg pow reciprocal round rsqrt sigmoid sign sin sinh sqrt sub tan tanh
trunc
"""


def _each(name: str, compute: Callable[..., Any]) -> Callable[..., Any]:
    def foreach(*args: Any, **keywords: Any) -> Any:
        """A list has an argument for each tensor, and anything else is for all of them."""
        counts = {len(x) for x in (*args, *keywords.values()) if isinstance(x, list | tuple)}
        if len(counts) != 1 or 0 in counts:
            raise ProgramError(
                f"{foreach.__name__} needs lists of one length, not 0, and got {sorted(counts)}"
            )
        results = tuple(
            compute(*(_at(x, i) for x in args), **{key: _at(x, i) for key, x in keywords.items()})
            for i in range(*counts)
        )
        return args[0] if name.endswith("_") else results

    foreach.__name__ = foreach.__qualname__ = f"_foreach_{name}"
    return foreach


def _at(argument: Any, position: int) -> Any:
    return argument[position] if isinstance(argument, list | tuple) else argument


def _scaled(name: str, compute: Callable[..., Any]) -> Callable[..., Any]:
    """The factor may come by position, and as a list or a vector."""
    each = _each(name, compute)

    def foreach(*lists: Any, value: Any = 1, scalars: Any = None) -> Any:
        factor = lists[3] if len(lists) > 3 else value if scalars is None else scalars
        return each(*lists[:3], value=list(factor) if isinstance(factor, Tensor) and factor.ndim else factor)

    return foreach


def _norm(input: Tensor, ord: float = 2, dtype: DType | None = None) -> Any:
    return input.norm(ord, dtype=dtype)


def _powsum(input: Tensor, ord: float = 2, dtype: DType | None = None) -> Any:
    return input.to(dtype or input.dtype).abs().pow(ord).sum()


def table() -> dict[str, Callable[..., Any]]:
    ops = {name: FUNCTIONS[name] for name in _ALSO_IN_PLACE.split()}
    ops |= {"maximum": ops["clamp_min"], "minimum": ops["clamp_max"]}
    ops |= {f"{name}_": in_place(compute) for name, compute in ops.items()}
    ops |= {name: getattr(Tensor, name) for name in ("clone", "copy_", "max", "mm", "zero_")}
    ops |= {"norm": _norm, "powsum": _powsum}
    return {
        f"_foreach_{name}": (_scaled if name.startswith("addc") else _each)(name, compute)
        for name, compute in ops.items()
    }
