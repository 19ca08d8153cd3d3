"""A module as a function of its parameters and buffers."""

from collections.abc import Mapping, Sequence
from typing import Any

from .. import changes
from ..ir.errors import ArgumentError, ArgumentTypeError, ProgramError
from ..nn.module import Module
from ..nn.parameter import Parameter
from ..tensors import Tensor, tensor_of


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
    own = dict(module.named_parameters(remove_duplicate=False))
    own |= module.named_buffers(remove_duplicate=False)
    given = _merged(parameter_and_buffer_dicts)
    if tie_weights:
        given |= _tied(own, given)
    if strict and given.keys() != own.keys():
        missing, unexpected = sorted(own.keys() - given.keys()), sorted(given.keys() - own.keys())
        raise ProgramError(f"functional_call lacks the keys {missing}, and did not expect {unexpected}")
    modules = dict(module.named_modules(remove_duplicate=False))
    places = {name: (vars(modules[path]), key) for name, path, key in _split(given) if path in modules}
    before = {name: holder[key] for name, (holder, key) in places.items() if key in holder}
    # A parameter must stay one, or the module's `parameters()` would leave it out.
    placed = {
        name: tensor_of(given[name]._state, Parameter) if isinstance(old, Parameter) else given[name]
        for name, old in before.items()
    }

    def put(tensors: Mapping[str, Any]) -> None:
        for name, tensor in tensors.items():
            holder, key = places[name]
            holder[key] = tensor
        changes.structure.renew()

    put(placed)
    try:
        return module(*(() if args is None else args if isinstance(args, tuple) else (args,)), **kwargs or {})
    finally:
        if isinstance(parameter_and_buffer_dicts, dict):  # it gets the buffers that the module assigned anew
            for name in placed.keys() & parameter_and_buffer_dicts.keys():
                holder, key = places[name]
                if holder[key] is not placed[name]:
                    parameter_and_buffer_dicts[name] = holder[key]
        put(before)


def _split(names: Mapping[str, Any]) -> list[tuple[str, str, str]]:
    """Each name, with the path of its module and its attribute there."""
    return [(name, *name.rpartition(".")[::2]) for name in names]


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
