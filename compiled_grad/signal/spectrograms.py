"""The short-time Fourier transform, and its inverse."""

from .. import fft
from ..core.tensor import Tensor, read
from ..ir.eager.checks import require_none
from ..ir.errors import ProgramError
from ..nn.functional import pad
from ..ops.gate import takes_complex
from ..ops.pairs import view_as_real
from ..ops.registry import op

_LEAST_OVERLAP = 1e-11  # of the squared windows, as in PyTorch


def _framing(
    input: Tensor, n_fft: int, hop_length: int | None, win_length: int | None, window: Tensor | None
) -> tuple[int, Tensor]:
    """The hop, and the window in the middle of a frame."""
    hop, width = n_fft // 4 if hop_length is None else hop_length, n_fft if win_length is None else win_length
    if hop < 1 or not 0 < width <= n_fft:
        raise ProgramError(f"frames of {n_fft} points cannot have a hop of {hop} and a window of {width}")
    window = input.new_ones(width, dtype=input.dtype.part) if window is None else window
    if window.shape != (width,):
        raise ProgramError(f"the window must have win_length points, {width}, and has {tuple(window.shape)}")
    before = (n_fft - width) // 2
    return hop, pad(window, (before, n_fft - width - before)) if width < n_fft else window


@takes_complex
@op()
def stft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Tensor:
    """The spectra of overlapping frames of a signal, or of a batch of them: by frequency, then by frame."""
    if input.ndim not in (1, 2) or not input.dtype.part.is_floating_point:
        raise ProgramError(
            f"stft needs a signal of floats or a batch, not {input.dtype.name}{list(input.shape)}"
        )
    hop, window = _framing(input, n_fft, hop_length, win_length, window)
    is_complex = input.is_complex() or window.is_complex()
    if return_complex is None and not is_complex:
        raise ProgramError("stft of a real signal needs return_complex", help="pass return_complex=True")
    if (onesided and is_complex) or (center and align_to_window is not None):
        raise ProgramError(
            "stft takes `onesided` only for real numbers, and `align_to_window` only uncentred"
        )
    if center:
        input = pad(input[None], (n_fft // 2,) * 2, pad_mode)[0]
    elif align_to_window:
        input = pad(input, ((n_fft - (win_length or n_fft)) // 2,) * 2)
    transform = fft.fft if is_complex or onesided is False else fft.rfft
    result = transform(input.unfold(-1, n_fft, hop) * window, norm="ortho" if normalized else None).mT
    return view_as_real(result) if return_complex is False else result


def _overlapped(frames: Tensor, hop: int) -> Tensor:
    """The sum of frames that start `hop` apart."""
    *batch, count, size = frames.shape
    reach = -(-size // hop)
    total = frames.new_zeros(*batch, count + reach - 1, hop)
    for number, piece in enumerate(frames.split(hop, -1)):
        total[..., number : number + count, : piece.shape[-1]] += piece
    return total.flatten(-2)[..., : size + hop * (count - 1)]


@takes_complex
@op()
def istft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> Tensor:
    """The signal whose `stft` is nearest to this."""
    if input.ndim not in (2, 3) or not input.is_complex() or not input.numel():
        raise ProgramError(f"istft needs complex spectra, and got {input.dtype.name}{list(input.shape)}")
    hop, window = _framing(input, n_fft, hop_length, win_length, window)
    onesided = input.shape[-2] != n_fft if onesided is None else onesided
    if input.shape[-2] != (n_fft // 2 + 1 if onesided else n_fft) or hop > (win_length or n_fft):
        raise ProgramError(f"{input.shape[-2]} frequencies and a hop of {hop} do not fit these frames")
    if onesided if return_complex else window.is_complex():
        raise ProgramError("a complex signal needs return_complex=True, and both sides of each spectrum")
    transform = fft.ifft if return_complex else fft.irfft
    frames = transform(input.mT, n_fft, norm="ortho" if normalized else None) * window
    signal, cover = (_overlapped(x, hop) for x in (frames, (window * window).expand(frames.shape[-2:])))
    start = n_fft // 2 if center else 0
    kept = slice(start, cover.shape[0] - start if length is None else start + length)
    require_none(read(cover[kept].abs() < _LEAST_OVERLAP), "istft needs windows that leave no point out")
    signal = signal[..., kept] / cover[kept]
    return signal if length is None else pad(signal, (0, length - signal.shape[-1]))
