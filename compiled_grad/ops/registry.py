"""One decorator makes a function an op: `cg.name(x)`, `x.name()`, and if asked `x.name_()`."""

import functools
import re
from collections.abc import Callable
from typing import Any, TypeVar, cast

from ..core.autocast import Autocast, autocasting, without_autocast
from ..core.tensor import Sparse, Tensor, any_state, not_a_tensor, state_of
from ..core.weak import Weak, shadow_of
from ..ir.context import context
from ..ir.errors import ProgramError
from ..ir.layout import compose, invert
from ..ir.types import float64
from .anomalies import run_watched
from .gate import gated, involves_complex, rule_of
from .masked import Masked
from .promotion import as_dtype, can_cast, value_of
from .yielding import yielding

F = TypeVar("F", bound=Callable[..., Any])

FUNCTIONS: dict[str, Callable[..., Any]] = {}

_NUMPY_SPELLINGS = {"axis": "dim", "keepdims": "keepdim"}
_UNWATCHED = re.compile(".*empty.*|resize.*|item")  # they leave memory as it is, or look at their caller


def op(
    *aliases: str,
    method: bool = True,
    function: bool = True,
    inplace: bool = False,
    autocast: Autocast | None = None,
    yields: bool = False,
    doc: str = "",
) -> Callable[[F], F]:
    """Register under its own name and the aliases. A name like `__len__` is only ever a method.

    An op `yields` if it only moves, joins, reduces or multiplies elements: see `yielding`.
    `doc` is the docstring of a function that was made by another. It refuses complex numbers: see `gate`.
    """

    def register(compute: F) -> F:
        compute.__doc__ = doc or compute.__doc__
        compute = yielding(compute) if yields else compute
        compute = autocasting(autocast)(compute) if autocast else compute
        public = with_common_keywords(compute)
        compute = compute if compute.__name__.startswith("__") else gated(compute)
        for name in (compute.__name__, *aliases):
            if name.startswith("__"):
                setattr(Tensor, name, compute)
                continue
            if function:
                FUNCTIONS[name] = public
            if method:
                setattr(Tensor, name, public)
            if inplace:
                setattr(Tensor, f"{name}_", in_place(without_autocast(public)))
        return compute

    return register


def method(*aliases: str, **options: Any) -> Callable[[F], F]:
    return op(*aliases, function=False, **options)


def function(*aliases: str, **options: Any) -> Callable[[F], F]:
    return op(*aliases, method=False, **options)


def with_common_keywords(compute: F) -> F:
    """`out`, NumPy's `axis` and `keepdims`, and Python's types as dtypes."""
    takes_tensor = next(iter(compute.__annotations__.items()), None) == ("input", Tensor)
    is_watched = not _UNWATCHED.fullmatch(compute.__name__)

    @functools.wraps(compute)
    def public(*args: Any, out: Any = None, **keywords: Any) -> Any:
        if args and not isinstance(args[0], Tensor):
            if isinstance(args[0], Sparse) and compute.__name__ in vars(type(args[0])) and out is None:
                return getattr(args[0], compute.__name__)(*args[1:], **keywords)
            if takes_tensor:
                raise not_a_tensor(args[0])
        if keywords:
            keywords = {_NUMPY_SPELLINGS.get(name, name): value for name, value in keywords.items()}
            if "dtype" in keywords:
                keywords["dtype"] = as_dtype(keywords["dtype"])
        if context.anomalies and is_watched:
            return run_watched(compute.__name__, functools.partial(public, out=out), args, keywords)
        is_complex = involves_complex(args) or (keywords and involves_complex(keywords.values()))
        if out is None:
            return rule_of(compute)(*args, **keywords) if is_complex else compute(*args, **keywords)
        result = (rule_of if is_complex else without_autocast)(compute)(*args, **keywords)
        for target, part in zip(out, result) if isinstance(result, tuple) else [(out, result)]:
            if target.numel() == 0:
                target.data = target.new_empty(part.shape)
            assign(target, part)
        return out

    vars(public)["on_reals"] = compute
    return cast(F, public)


def in_place(compute: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(compute)
    def update(self: Tensor, *args: Any, **keywords: Any) -> Tensor:
        if isinstance(self, Masked):
            return self.update(compute(self, *args, **keywords))
        any_state(self).prepare_write()
        assign(self, compute(self, *args, **keywords))
        return self

    update.__doc__ = f"Like `{compute.__name__}`, but in place."
    return update


def assign(tensor: Tensor, result: Tensor) -> None:
    """Write an op's result in place."""
    target, source = any_state(tensor), any_state(result)
    given, own = source.tensor_type, target.tensor_type
    if given != own and (given.shape != own.shape or not can_cast(given.dtype, own.dtype)):
        raise ProgramError(f"the result is {given}, and cannot be written in place into a {own}")
    if target.is_complex:
        source = any_state(result.to(own.dtype))
    target.write(source.read().cast(target.type.dtype), derived=True)
    if type(tensor) is Weak and (shadow := shadow_of(tensor)) is not None:
        state_of(shadow).write(value_of(result, float64))
    storage, home = source.variable.storage, target.variable.storage
    if context.recording and source.type == target.type and source.base is None and not home.shared:
        # What backward saved of the result is now the target's: a later write there must know.
        for borrow in storage.borrowers(source.layout):
            relative = compose(borrow.layout, invert(source.layout))
            if layout := relative and compose(relative, target.layout):
                borrow.move(home, layout)
