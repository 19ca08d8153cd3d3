"""A module as a function of its parameters and buffers."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..core.tensor import Tensor, tensor_of
from ..ir.errors import ArgumentError, ArgumentTypeError, ProgramError
from ..nn.module import Module
from ..nn.parameter import Parameter

_ABSENT = object()


def functional_call(
    module: Module,
    parameter_and_buffer_dicts: Mapping[str, Tensor] | Sequence[Mapping[str, Tensor]],
    args: Any = None,
    kwargs: dict[str, Any] | None = None,
    *,
    tie_weights: bool = True,
    strict: bool = False,
) -> Any:
    """Call `module` with the given tensors in place of its own of those names.

    With `tie_weights`, a tensor that the module has under several names is replaced under all of them.
    With `strict`, the names must be exactly the module's.
    """
    if not isinstance(args, tuple):
        args = () if args is None else (args,)
    own: dict[str, Tensor] = dict(module.named_parameters(remove_duplicate=False))
    own |= module.named_buffers(remove_duplicate=False)
    given = _merged(parameter_and_buffer_dicts)
    if tie_weights:
        given |= _tied(own, given)
    if strict and given.keys() != own.keys():
        missing, unexpected = sorted(own.keys() - given.keys()), sorted(given.keys() - own.keys())
        raise ProgramError(f"functional_call lacks the keys {missing}, and did not expect {unexpected}")
    # A parameter must stay one, or the module's `parameters()` would leave it out.
    parameters = {id(tensor): tensor_of(tensor._state, Parameter) for tensor in given.values()}
    swaps = [
        _Swap(module, name, parameters[id(tensor)] if isinstance(own.get(name), Parameter) else tensor)
        for name, tensor in given.items()
    ]
    for swap in swaps:
        swap.put(swap.given)
    try:
        return module(*args, **(kwargs or {}))
    finally:
        if isinstance(dicts := parameter_and_buffer_dicts, dict):  # it gets what the module assigned anew
            dicts |= {s.name: s.current for s in swaps if s.name in dicts and s.current is not s.given}
        for swap in swaps:
            swap.put(swap.own)


class _Swap:
    """One attribute of a submodule, and the two tensors that take turns in it."""

    def __init__(self, module: Module, name: str, given: Tensor) -> None:
        path, _, self._key = name.rpartition(".")
        self.name, self._attributes = name, vars(module.get_submodule(path))
        self.own, self.given = self.current, given

    @property
    def current(self) -> Any:
        return self._attributes.get(self._key, _ABSENT)

    def put(self, item: Any) -> None:
        self._attributes[self._key] = item
        if item is _ABSENT:
            del self._attributes[self._key]


def _merged(dicts: Mapping[str, Tensor] | Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    merged: dict[str, Tensor] = {}
    for tensors in [dicts] if isinstance(dicts, Mapping) else dicts:
        for name, tensor in tensors.items():
            if name in merged:
                raise ArgumentError(f"functional_call got {name!r} in more than one dictionary")
            if not isinstance(tensor, Tensor):
                raise ArgumentTypeError(f"{name!r} must be a tensor, not a {type(tensor).__name__}")
            merged[name] = tensor
    return merged


def _tied(own: Mapping[str, Tensor], given: Mapping[str, Tensor]) -> dict[str, Tensor]:
    replacements: dict[int, Tensor] = {}
    for name, tensor in given.items():
        if name in own and replacements.setdefault(id(own[name]), tensor) is not tensor:
            raise ArgumentError(
                f"functional_call got different tensors for {name!r} and a name that is tied to it",
                help="give only one of them, or pass tie_weights=False",
            )
    return {name: replacements[id(tensor)] for name, tensor in own.items() if id(tensor) in replacements}
