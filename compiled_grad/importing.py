"""The way in from PyTorch, which is imported only now."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .pytorch.module import TorchModule


def from_torch(module: Any) -> "TorchModule":
    """A module of ours that runs a PyTorch module's own code, on a copy of its weights."""
    from .pytorch.copying import imported

    return imported(module)  # type: ignore[no-any-return]
