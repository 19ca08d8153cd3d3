"""The tensor class. Its ops are the functions of `ops/`, which add themselves as methods."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, SupportsIndex, cast, overload

from ..ir.context import context
from ..ir.eager.history import Step
from ..ir.eager.value import Value
from ..ir.errors import ArgumentTypeError, ProgramError, UnsupportedError
from ..ir.sizes import product
from ..ir.types import DType, no_complex
from .names import attributes, unknown_name
from .state import State

if TYPE_CHECKING:
    from ..stubs.tensor import Methods
    from .trace import Trace
else:
    Methods = object


class Size(tuple[int, ...]):
    """A tensor's shape."""

    __slots__ = ()

    def numel(self) -> int:
        """The number of elements in a tensor of this shape."""
        return product(self)  # type: ignore[return-value]

    @overload
    def __getitem__(self, index: SupportsIndex) -> int: ...
    @overload
    def __getitem__(self, index: slice) -> Size: ...
    def __getitem__(self, index: Any) -> Any:
        item = super().__getitem__(index)
        return Size(item) if isinstance(index, slice) else item

    def __add__(self, other: Any) -> Size:
        return Size((*self, *other)) if isinstance(other, tuple) else NotImplemented

    def __radd__(self, other: Any) -> Size:
        return Size((*other, *self)) if isinstance(other, tuple) else NotImplemented

    def __mul__(self, count: Any) -> Size:
        return Size(tuple(self) * count)

    __rmul__ = __mul__

    def __repr__(self) -> str:
        return f"compiled_grad.Size({list(self)})"


class Tensor(Methods):
    """An array with a history, spelled as PyTorch's is."""

    __slots__ = ("__dict__", "__weakref__", "_state")
    __array_priority__ = 1000  # so that `array * tensor` comes to us
    _state: State

    def __init_subclass__(cls, **keywords: Any) -> None:
        if "__torch_function__" in vars(cls):
            raise UnsupportedError(f"{cls.__name__} defines __torch_function__, which no op would call")
        super().__init_subclass__(**keywords)

    @property
    def shape(self) -> Size:
        """The size of each dimension."""
        state = state_of(self, True)
        return Size(state.layout.shape[:-1] if state.is_complex else state.layout.shape)  # type: ignore[arg-type]

    @property
    def ndim(self) -> int:
        """The number of dimensions."""
        state = state_of(self, True)
        return len(state.layout.shape) - state.is_complex

    @property
    def dtype(self) -> DType:
        """The type of the elements."""
        state = state_of(self, True)
        dtype = state.variable.storage.type.dtype
        return dtype.to_complex() if state.is_complex else dtype

    @property
    def requires_grad(self) -> bool:
        """Whether backward gives this tensor a gradient. It can be set on a leaf."""
        return any_state(self).history() is not None

    @requires_grad.setter
    def requires_grad(self, required: bool) -> None:
        any_state(self).require_grad(bool(required))

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        """Set `requires_grad`, and return the tensor."""
        self.requires_grad = requires_grad
        return self

    @property
    def grad_fn(self) -> Step | None:
        """The last step of the history, or None for a leaf."""
        state = any_state(self)
        return None if state.history() is state.leaf else state.history()

    @property
    def is_leaf(self) -> bool:
        """Whether the tensor has no history of being computed from others."""
        return self.grad_fn is None

    @property
    def grad(self) -> Tensor | None:
        """Filled by `backward` for leaves, and for any other tensor with history that is still held."""
        return grad_of(_consulted(self))

    @grad.setter
    def grad(self, grad: Tensor | None) -> None:
        state = _consulted(self)
        if grad is not None:
            given = any_state(grad).tensor_type if isinstance(grad, Tensor) else type(grad).__name__
            if given != (own := state.tensor_type):
                raise ProgramError(f"the grad of a {own} must be None or of that type, not {given}")
        set_grad(state, grad)

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    @property
    def data(self) -> Tensor:
        """The same memory, with a new history."""
        return tensor_of(any_state(self).detached("`.data` has no history"))

    @data.setter
    def data(self, data: Tensor) -> None:
        state, source = any_state(self), any_state(data)
        is_same = source.variable.storage is state.variable.storage and source.layout == state.layout
        if not is_same or source.is_complex != state.is_complex:
            state.rebind(source.variable.storage, source.layout)
            state.is_complex = source.is_complex

    @staticmethod
    def _make_subclass(cls: type[Tensor], data: Tensor, require_grad: bool = False) -> Any:
        """Subclasses written for PyTorch call this in `__new__`."""
        return tensor_of(any_state(data).detached(), cls).requires_grad_(require_grad)

    def __len__(self) -> int:
        if not self.shape:
            raise ArgumentTypeError("len() of a 0-d tensor")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        if not self.shape:
            raise ArgumentTypeError("iteration over a 0-d tensor")
        return (self[i] for i in range(len(self)))

    __hash__ = object.__hash__

    if not TYPE_CHECKING:  # or a checker would take a misspelt name for an attribute

        def __getattr__(self, name: str) -> Any:
            raise unknown_name("a tensor", name, attributes(type(self)))


class Sparse:
    """The base of a sparse tensor. `cg.name(x)` calls its method of that name, if it has one."""


def tensor_of(state: State, cls: type[Tensor] = Tensor) -> Tensor:
    tensor = object.__new__(cls)
    tensor._state = state
    return tensor


def tensor_for(state: State) -> Tensor:
    """The tensor that a compiled function was given, so that it can return that very object."""
    tensor = state.tensor() if state.tensor else None
    return tensor_of(state) if tensor is None else tensor


def not_a_tensor(given: object) -> ArgumentTypeError:
    kind = type(given)
    if issubclass(kind, Sparse):
        return ArgumentTypeError("expected a dense tensor, and got a sparse one", help="call to_dense()")
    if not hasattr(given, "__dlpack__"):
        return ArgumentTypeError(f"expected a tensor, and got {kind.__name__}")
    return ArgumentTypeError(
        f"expected a tensor, and got {kind.__module__}.{kind.__name__}", help="convert it with as_tensor()"
    )


def current_trace() -> Trace:
    """While tracing, `context.trace` with the type that `ir` cannot name."""
    return cast("Trace", context.trace)


def state_of(tensor: Tensor, or_pairs: bool = False) -> State:
    """The tensor's state or, while tracing, its proxy. Only code that asks for pairs gets a complex one's."""
    try:
        state = tensor._state
    except AttributeError:
        raise not_a_tensor(tensor) from None
    if state.is_complex and not or_pairs:
        raise no_complex()
    if context.watch:
        state = context.watch.using(tensor)
    if context.trace is None or state.variable.storage.graph is context.graph:
        return state
    return current_trace().proxy(state)


def any_state(tensor: Tensor) -> State:
    """Of a real or a complex tensor. Whoever makes another tensor of it must pass `is_complex` on."""
    return state_of(tensor, True)


def paired(new: Tensor, is_complex: bool = True) -> Tensor:
    """Say of a tensor that was just made whether its last axis holds the parts of complex numbers."""
    new._state.is_complex = is_complex
    return new


def read(tensor: Tensor) -> Value:
    """What the tensor holds now."""
    return state_of(tensor).read()


def wrap(value: Value, order: Sequence[int] | None = None, device: str | None = None) -> Tensor:
    """A new tensor that holds `value`, contiguous unless `order` lists its axes otherwise."""
    return tensor_of(State.holding(value, order, device))


def _consulted(tensor: Tensor) -> State:
    state = any_state(tensor)
    if context.trace:
        current_trace().consulting_grad(state)
    return state


def grad_of(state: State) -> Tensor | None:
    if context.trace:
        current_trace().reading_grad(state)
    if state.watched and state.grad is not None:
        state.touch_grad()
    return peek_grad(state)


def peek_grad(state: State) -> Tensor | None:
    if state.grad is not None and not isinstance(state.grad, Tensor):
        state.grad = state.grad()
    return state.grad


def set_grad(state: State, grad: Any) -> None:
    if state.watched and grad is not state.grad:
        state.touch_grad()
    state.grad = grad
