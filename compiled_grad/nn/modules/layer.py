"""What the built-in layers share."""

import inspect
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, ParamSpec, Protocol, TypeVar

from ...core.tensor import Tensor
from ...ir.errors import ArgumentTypeError
from ...ir.types import DType
from ...ops.creation import zeros
from .. import init
from ..module import Module
from ..parameter import Parameter

if TYPE_CHECKING:
    P = ParamSpec("P")
    R = TypeVar("R", covariant=True)

    class _Forward(Protocol[P, R]):
        """Gives a call of a layer the type of its `forward`."""

        def forward(self, *args: P.args, **keywords: P.kwargs) -> R: ...


class Layer(Module):
    """A module that prints the options that it was made with."""

    _printed: ClassVar[str] = ""  # those that show even at their defaults; with "=", by name

    if TYPE_CHECKING:

        def __call__(self: _Forward[P, R], *args: P.args, **keywords: P.kwargs) -> R: ...

    def _defaults(self) -> dict[str, Any]:
        signatures = [
            inspect.signature(vars(c)["__init__"]) for c in type(self).__mro__ if "__init__" in vars(c)
        ]
        return {name: x.default for signature in signatures for name, x in signature.parameters.items()}

    def extra_repr(self) -> str:
        options = {name: x for name, x in vars(self).items() if not isinstance(x, Tensor | Module)}
        if not isinstance(options.get("bias"), bool):
            options["bias"] = vars(self).get("bias", True) is not None
        shown = {label.rstrip("="): label if "=" in label else "" for label in self._printed.split()}
        for name, default in self._defaults().items():
            value = options.get(name, default)
            parts = value if isinstance(value, tuple) else [value]
            if name not in shown and value != default and any(part != default for part in parts):
                shown[name] = f"{name}="
        return ", ".join(f"{label}{options[name]!r}" for name, label in shown.items() if name in options)


class Functional(Layer):
    """A function as a layer: the constructor takes the arguments that follow the function's inputs."""

    _function: ClassVar[Callable[..., Any]]
    _options: ClassVar[tuple[str, ...]]
    _signature: ClassVar[inspect.Signature]

    def __init_subclass__(cls, function: Callable[..., Any] | None = None, inputs: int = 1) -> None:
        if function:
            options = list(inspect.signature(function).parameters.values())[inputs:]
            cls._function, cls._options = staticmethod(function), tuple(option.name for option in options)
            cls._signature = inspect.Signature([option for option in options if option.name != "training"])

    def __init__(self, *args: Any, **keywords: Any) -> None:
        try:
            given = self._signature.bind(*args, **keywords)
        except TypeError as error:
            raise ArgumentTypeError(f"{type(self).__name__}: {error}") from None
        given.apply_defaults()
        for name, value in given.arguments.items():
            if isinstance(value, Tensor):
                self.register_buffer(name, value)
            else:
                setattr(self, name, value)

    def _defaults(self) -> dict[str, Any]:
        return {name: option.default for name, option in self._signature.parameters.items()}

    def __parts__(self) -> list[str]:
        return [*super().__parts__(), *self._options]

    def forward(self, *inputs: Any, **named_inputs: Any) -> Any:
        options = {name: getattr(self, name) for name in self._options}
        return type(self)._function(*inputs, **named_inputs, **options)


def new_parameter(shape: Sequence[int], device: Any, dtype: DType | None) -> Parameter:
    return Parameter(zeros(tuple(shape), device=device, dtype=dtype))


def reset_uniformly(fan_in: int, *parameters: Tensor | None) -> None:
    bound = fan_in**-0.5 if fan_in else 0
    for parameter in parameters:
        if parameter is not None:
            init.uniform_(parameter, -bound, bound)
