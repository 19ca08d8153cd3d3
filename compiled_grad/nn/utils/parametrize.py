"""Attributes that are computed from other tensors each time that they are read."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, TypeVar

from ...autograd.modes import no_grad
from ...control.body import BodyTrace
from ...core.tensor import Tensor, any_state
from ...ir.context import context
from ...ir.errors import ArgumentError, ArgumentTypeError, Error, ProgramError, UnsupportedError
from ..module import Module
from ..modules.container import ModuleDict, ModuleList
from ..parameter import Parameter

__all__ = [
    "ParametrizationList",
    "cached",
    "is_parametrized",
    "register_parametrization",
    "remove_parametrizations",
    "type_before_parametrizations",
]

M = TypeVar("M", bound=Module)


class NoInverse(UnsupportedError):
    """What a built-in `right_inverse` raises where a user's would raise `NotImplementedError`."""


def _inverse_if_any(module: Module, value: Any) -> Any:
    try:
        return module.right_inverse(value) if hasattr(module, "right_inverse") else value
    except NotImplementedError as error:
        if isinstance(error, Error) and not isinstance(error, NoInverse):  # it has one, which we cannot run
            raise
        return value


class ParametrizationList(ModuleList):
    """Applies its modules in turn to `original`, or to `original0`, `original1` and so on."""

    _caches: ClassVar[list[dict[Module, Tensor]]] = []  # one for each open `cached` block

    def __init__(self, modules: Sequence[Module], original: Tensor, unsafe: bool = False) -> None:
        super().__init__(modules)
        given, parts = original.detach(), original
        with no_grad():
            for module in list(self)[::-1]:
                parts = _inverse_if_any(module, parts)
        self.unsafe, self.is_tensor = unsafe, isinstance(parts, Tensor)
        self.ntensors = 1 if self.is_tensor else len(parts)
        if self.is_tensor:
            _hold(self, "original", original)  # the same object, so an optimizer still finds it
            self._set_originals(parts)
        else:
            for name, part in zip(self._names(), parts):
                is_trained = isinstance(original, Parameter)
                _hold(self, name, Parameter(part, original.requires_grad) if is_trained else part)
        if not unsafe:
            try:
                _require_like(self(), given)
            except Exception:
                original.data = given
                raise

    def _names(self) -> list[str]:
        return ["original"] if self.is_tensor else [f"original{i}" for i in range(self.ntensors)]

    def _set_originals(self, value: Any) -> None:
        originals, parts = [getattr(self, x) for x in self._names()], [value] if self.is_tensor else value
        if [getattr(part, "dtype", None) for part in parts] != [x.dtype for x in originals]:
            raise ArgumentError("right_inverse must return a tensor for each original, of that one's dtype")
        for original, part in zip(originals, parts):
            original.data = part

    def right_inverse(self, value: Tensor) -> None:
        """Set the originals to what gives this value. Assigning to the attribute does that."""
        if isinstance(value, Parameter):
            raise ArgumentTypeError(
                "a parameter cannot replace a parametrized tensor", help="assign its .data"
            )
        with no_grad():
            for module in list(self)[::-1]:
                if not hasattr(module, "right_inverse"):
                    raise ProgramError(f"{type(module).__name__} has no right_inverse, which assigning needs")
                value = module.right_inverse(value)
        self._set_originals(value)

    def forward(self) -> Any:
        values = [getattr(self, name) for name in self._names()]
        for module in self:
            values = [module(*values)]
        return values[0]

    def _attribute(self) -> Any:
        """`Module` calls this for the attribute's value. What a body computes ends with it."""
        cache = self._caches[0] if self._caches else {}
        if self in cache:
            return cache[self]
        return self() if isinstance(context.trace, BodyTrace) else cache.setdefault(self, self())


def _hold(module: Module, name: str, tensor: Tensor) -> None:
    if isinstance(tensor, Parameter):
        module.register_parameter(name, tensor)
    else:
        module.register_buffer(name, tensor)


def _require_like(result: Any, tensor: Tensor) -> None:
    found = any_state(result).tensor_type if isinstance(result, Tensor) else type(result).__name__
    if found != any_state(tensor).tensor_type:
        raise ArgumentError(
            f"this parametrization turns a {any_state(tensor).tensor_type} into a {found}",
            help="pass unsafe=True if that is meant",
        )


def register_parametrization(
    module: M, tensor_name: str, parametrization: Module, *, unsafe: bool = False
) -> M:
    """From now on the attribute is `parametrization` of what it was, which moves to `parametrizations`."""
    parametrization.train(module.training)
    if is_parametrized(module, tensor_name):
        if not unsafe:
            _require_like(parametrization(tensor := getattr(module, tensor_name)), tensor)
        module.parametrizations[tensor_name].append(parametrization).unsafe |= unsafe
        return module
    if tensor_name not in module._parameters and tensor_name not in module._buffers:
        raise ArgumentError(f"this {type(module).__name__} has no parameter or buffer {tensor_name!r}")
    steps = ParametrizationList([parametrization], getattr(module, tensor_name), unsafe)
    Module.__delattr__(module, tensor_name)  # a container keeps its place
    if not is_parametrized(module):
        Module.__setattr__(module, "parametrizations", ModuleDict())
    module.parametrizations[tensor_name] = steps
    return module


def remove_parametrizations(module: M, tensor_name: str, leave_parametrized: bool = True) -> M:
    """Make the attribute a plain tensor again: with its present value, or else the original."""
    if not is_parametrized(module, tensor_name):
        raise ArgumentError(f"{tensor_name!r} of this {type(module).__name__} is not parametrized")
    steps = module.parametrizations[tensor_name]
    if steps.is_tensor:
        tensor = steps.original
        if leave_parametrized:
            tensor.data = getattr(module, tensor_name)
    elif leave_parametrized:
        tensor = getattr(module, tensor_name).detach()
        tensor = Parameter(tensor, steps.original0.requires_grad) if steps._parameters else tensor
    else:
        raise ArgumentError(f"{tensor_name!r} has several originals, so none can take its place")
    del module.parametrizations[tensor_name]
    if not module.parametrizations:
        del module.parametrizations
    _hold(module, tensor_name, tensor)
    return module


def is_parametrized(module: Module, tensor_name: str | None = None) -> bool:
    """Whether that attribute is, or without a name, any."""
    names = vars(module).get("parametrizations")
    return isinstance(names, ModuleDict) and (bool(names) if tensor_name is None else tensor_name in names)


def type_before_parametrizations(module: Module) -> type:
    """The module's class, which a parametrization does not change here."""
    return type(module)


@contextlib.contextmanager
def cached() -> Iterator[None]:
    """Within the block, each parametrized attribute is computed only once."""
    ParametrizationList._caches.append({})
    try:
        yield
    finally:
        ParametrizationList._caches.pop()
