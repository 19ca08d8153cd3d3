"""`torch.utils.tensorboard`, by way of tensorboardX, which the `tensorboard` extra installs."""

from typing import Any

import tensorboardX

from ..core.tensor import Tensor

__all__ = ["SummaryWriter"]


def _plain(item: Any) -> Any:
    if isinstance(item, dict):
        return {key: _plain(value) for key, value in item.items()}
    if isinstance(item, Tensor):
        return (item.float() if item.dtype.is_half else item).numpy(force=True)
    return item


def _taking_tensors(name: str) -> Any:
    add = getattr(tensorboardX.SummaryWriter, name)

    def call(*args: Any, **keywords: Any) -> Any:
        return add(*map(_plain, args), **_plain(keywords))

    call.__doc__ = f"tensorboardX's `{name}`, which here takes tensors too."
    return call


class SummaryWriter(tensorboardX.SummaryWriter):  # type: ignore[misc]
    """Writes TensorBoard's event files."""

    add_scalar, add_scalars, add_histogram, add_image, add_images = map(
        _taking_tensors, ["add_scalar", "add_scalars", "add_histogram", "add_image", "add_images"]
    )
