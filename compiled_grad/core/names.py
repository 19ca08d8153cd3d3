"""The error for a name that does not exist, which says so if PyTorch has it."""

import difflib
import re
from collections.abc import Iterable
from functools import cache
from importlib import import_module, resources

from ..ir.errors import UnknownNameError

_PACKAGE = __name__.partition(".")[0]
_COMPLEX = re.compile(
    r"complex\d*|bcomplex32|c(float|double|half)|eig(vals)?|fft|i?stft|imag|polar|view_as_(complex|real)"
)
# Where the nearest op is not the nearest spelling.
_INSTEAD = {
    "cholesky": "linalg.cholesky",
    "functional": "compiled_grad.func",
    "histogram": "histc",
    "lu": "linalg.lu_factor",
    "qr": "linalg.qr",
    "resize_": "reshape",
    "triangular_solve": "linalg.solve_triangular",
}


@cache
def _pytorch_names() -> dict[str, list[str]]:
    """By the owner as errors name it: the first line of each paragraph of the file."""
    text = resources.files(__package__).joinpath("pytorch_names.txt").read_text(encoding="utf-8")
    paragraphs = (paragraph.partition(":\n") for paragraph in text.split("\n\n"))
    return {owner: names.split() for owner, _, names in paragraphs}


def unknown_name(owner: str, name: str, known: Iterable[str], like: str = "") -> AttributeError:
    """`like` is the owner's heading in the list of PyTorch's names, if that is not its own name."""
    message = f"{owner} has no attribute {name!r}"
    if name.startswith("_"):  # Python and NumPy probe for these all the time
        return AttributeError(message)
    nearest = difflib.get_close_matches(name, [other for other in known if not other.startswith("_")], n=3)
    if name in _pytorch_names().get(like or owner, ()):
        if _COMPLEX.fullmatch(name):
            help = "keep the real and imaginary parts in two tensors"
            return UnknownNameError(
                f"{message}: unlike PyTorch, this library has no complex numbers", help=help
            )
        message += ": PyTorch has it, and this library does not"
        if name in _INSTEAD:
            nearest = [_INSTEAD[name]]
        elif owner == _PACKAGE and name in import_module(f"{owner}.nn.functional").__all__:
            nearest = [f"nn.functional.{name}"]
        elif owner == _PACKAGE and hasattr(import_module(owner).Tensor, name):
            nearest = [f"Tensor.{name}"]
    return UnknownNameError(
        message, help=f"the nearest that there is: {', '.join(nearest)}" if nearest else ""
    )
