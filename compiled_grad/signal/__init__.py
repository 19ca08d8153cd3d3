"""Signal processing, with the names of `torch.signal`. Importing it registers `stft` and its kin as ops."""

from . import spectrograms, windows  # noqa: F401

__all__ = ["windows"]
