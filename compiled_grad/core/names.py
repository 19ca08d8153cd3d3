"""Errors for a name that does not exist, or an object of the wrong kind, say so if it is PyTorch's."""

import difflib
from collections.abc import Iterable, Iterator
from functools import cache
from importlib import import_module, resources

from ..ir.errors import UnknownNameError

_PACKAGE = __name__.partition(".")[0]
# Where the nearest op is not the nearest spelling.
_INSTEAD = {
    "chalf": "cfloat",
    "complex32": "complex64",
    "functional": "compiled_grad.func",
    "histogram": "histc",
    "resize_": "reshape",
}


@cache
def _pytorch_names() -> dict[str, set[str]]:
    """By the owner as errors name it: the first line of each paragraph of the file."""
    text = resources.files(__package__).joinpath("pytorch_names.txt").read_text(encoding="utf-8")
    paragraphs = (paragraph.partition(":\n") for paragraph in text.split("\n\n"))
    return {owner: set(names.split()) for owner, _, names in paragraphs}


def unknown_name(owner: str, name: str, known: Iterable[str], like: str = "") -> AttributeError:
    """`like` is the owner's heading in the list of PyTorch's names, if that is not its own name."""
    message = f"{owner} has no attribute {name!r}"
    if name.startswith("_"):  # Python and NumPy probe for these all the time
        return AttributeError(message)
    if name not in _pytorch_names().get(like or owner, ()):
        return UnknownNameError(message, cache(lambda: _advice(_spelt_like(name, known))))
    message += ": PyTorch has it, and this library does not"
    return UnknownNameError(
        message, cache(lambda: _advice(_instead(owner, name) or _spelt_like(name, known)))
    )


def attributes(item: object) -> Iterator[str]:
    """`dir`, put off until someone reads the error."""
    yield from dir(item)


def _spelt_like(name: str, known: Iterable[str]) -> list[str]:
    return difflib.get_close_matches(name, [other for other in known if not other.startswith("_")], n=3)


def _instead(owner: str, name: str) -> list[str]:
    if name in _INSTEAD:
        return [_INSTEAD[name]]
    if owner == _PACKAGE and name in import_module(f"{owner}.nn.functional").__all__:
        return [f"nn.functional.{name}"]
    return [f"Tensor.{name}"] * (owner == _PACKAGE and hasattr(import_module(owner).Tensor, name))


def _advice(nearest: list[str]) -> str:
    return f"the nearest that there is: {', '.join(nearest)}" if nearest else ""


def kind_of(item: object) -> str:
    """For a message. PyTorch's classes have the same names as ours, so theirs are marked."""
    return f"{type(item).__name__}{' of PyTorch' * is_pytorchs(item)}"


def is_pytorchs(item: object) -> bool:
    return any(kind.__module__.partition(".")[0] == "torch" for kind in type(item).__mro__)
