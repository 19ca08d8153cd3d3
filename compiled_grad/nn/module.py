"""The base class of models."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, Self

from .. import changes
from ..ir.errors import UnsupportedError
from ..names import unknown_name
from ..tensors import Tensor
from .parameter import Parameter


class Module(changes.Watched):
    """Its parameters, buffers and submodules are ordinary attributes."""

    training = True
    _buffer_names: dict[str, bool] = {}  # noqa: RUF012 - replaced, never changed; True if persistent

    def forward(self, *args: Any, **keywords: Any) -> Any:
        raise UnsupportedError(f"{type(self).__name__} has no forward method")

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        return self.forward(*args, **keywords)

    def __getattr__(self, name: str) -> Any:
        raise unknown_name(type(self).__name__, name, dir(self))

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        self._buffer_names = self._buffer_names | {name: persistent}
        setattr(self, name, tensor)

    def named_children(self) -> Iterator[tuple[str, Module]]:
        return ((name, item) for name, item in list(vars(self).items()) if isinstance(item, Module))

    def named_modules(self, prefix: str = "") -> Iterator[tuple[str, Module]]:
        seen, stack = set(), [(prefix, self)]
        while stack:
            path, module = stack.pop()
            if id(module) not in seen:
                seen.add(id(module))
                yield path, module
                stack += reversed([(_join(path, name), child) for name, child in module.named_children()])  # type: ignore[misc]

    def modules(self) -> Iterator[Module]:
        return (module for _, module in self.named_modules())

    def named_parameters(self, prefix: str = "") -> Iterator[tuple[str, Parameter]]:
        seen = set()
        for path, module in self.named_modules(prefix):
            for name, item in list(vars(module).items()):
                if isinstance(item, Parameter) and id(item) not in seen:
                    seen.add(id(item))
                    yield _join(path, name), item

    def parameters(self) -> Iterator[Parameter]:
        return (parameter for _, parameter in self.named_parameters())

    def apply(self, fn: Callable[[Module], Any]) -> Self:
        for _, child in self.named_children():
            child.apply(fn)
        fn(self)
        return self

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        for _, child in self.named_children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        return self.train(False)

    def zero_grad(self) -> None:
        for parameter in self.parameters():
            parameter.grad = None


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name
