"""Two jobs full of Fourier transforms, for this library, PyTorch and JAX. `science.py` times them."""

import numpy as np

MODES, WIDTH, LAYERS, DT = 12, 32, 4, 5e-3


def operator_data(batch, size):
    """The weights of a Fourier neural operator, its input and its target."""
    draw = np.random.default_rng(0).standard_normal

    def real(*shape):
        return (draw(shape) / np.sqrt(shape[0])).astype(np.float32)

    def spectral():
        return real(WIDTH, WIDTH, MODES, MODES, 2).view(np.complex64)[..., 0]

    weights = [real(3, WIDTH), real(WIDTH, 128), real(128, 1)]
    weights += [x for _ in range(LAYERS) for x in (spectral(), spectral(), real(WIDTH, WIDTH))]
    return weights, real(batch, size, size, 3), real(batch, size, size, 1)


def operator_loss(T, gelu, place, weights, x, target):
    """`place(like, low, high)` gives a spectrum that has only these two corners."""
    lift, widen, project, *layers = weights
    x = T.moveaxis(x @ lift, 3, 1)
    for low, high, mixing in zip(*[iter(layers)] * 3):
        spectrum = T.fft.rfft2(x)
        corners = (spectrum[:, :, :MODES, :MODES], low), (spectrum[:, :, -MODES:, :MODES], high)
        spectrum = place(spectrum, *(T.einsum("bixy,ioxy->boxy", *pair) for pair in corners))
        x = gelu(T.fft.irfft2(spectrum) + T.einsum("bixy,io->boxy", x, mixing))
    return ((gelu(T.moveaxis(x, 1, 3) @ widen) @ project - target) ** 2).mean()


def operator_step(T, batch=8, size=64):
    """A step of gradient descent, which returns the loss."""
    weights, x, target = operator_data(batch, size)
    if T.__name__ == "jax":
        return _jax_operator_step(T, weights, x, target)
    weights, x, target = [T.tensor(w, requires_grad=True) for w in weights], T.tensor(x), T.tensor(target)
    optimizer = T.optim.SGD(weights, 1e-2)

    def place(like, low, high):
        spectrum = T.zeros(like.shape, dtype=T.cfloat)
        spectrum[:, :, :MODES, :MODES], spectrum[:, :, -MODES:, :MODES] = low, high
        return spectrum

    def step():
        optimizer.zero_grad()
        (loss := operator_loss(T, T.nn.functional.gelu, place, weights, x, target)).backward()
        optimizer.step()
        return loss

    return step


def _jax_operator_step(jax, weights, *data):
    def place(like, low, high):
        return (
            jax.numpy.zeros_like(like).at[:, :, :MODES, :MODES].set(low).at[:, :, -MODES:, :MODES].set(high)
        )

    def loss_of(*args):
        return operator_loss(jax.numpy, lambda x: jax.nn.gelu(x, approximate=False), place, *args)

    @jax.jit
    def update(weights, *data):
        loss, gradients = jax.value_and_grad(loss_of)(weights, *data)
        return loss, [w - 1e-2 * g.conj() for w, g in zip(weights, gradients)]

    def step():
        loss, weights[:] = jax.block_until_ready(update(weights, *data))
        return loss

    data = jax.device_put(data)
    return step


def flow_gradient(T, size=128, steps=20):
    """The gradient of a flow's final enstrophy by its start, of which it returns the norm."""
    is_jax = T.__name__ == "jax"
    fft, array = (T.numpy.fft, T.numpy.asarray) if is_jax else (T.fft, T.tensor)
    ky, kx = np.meshgrid(np.fft.fftfreq(size, 1 / size), np.arange(size // 2 + 1), indexing="ij")
    k2, start = kx**2 + ky**2, np.random.default_rng(0).standard_normal((size, size))
    constants = kx, ky, 1 / np.maximum(k2, 1), k2 < (size / 3) ** 2, np.exp(-1e-3 * DT * k2), start
    kx, ky, inverse, resolved, decay, start = (array(x.astype(np.float32)) for x in constants)

    def advection(w):
        stream = w * inverse
        u, v = fft.irfft2(1j * ky * stream), fft.irfft2(-1j * kx * stream)
        return -resolved * fft.rfft2(u * fft.irfft2(1j * kx * w) + v * fft.irfft2(1j * ky * w))

    def step(t, w):
        slope = advection(w)
        return decay * (w + DT / 2 * slope) + DT / 2 * advection(decay * (w + DT * slope))

    def python_loop(first, stop, step, w):
        for t in range(first, stop):
            w = step(t, w)
        return w

    def enstrophy(start):
        loop = T.lax.fori_loop if is_jax else getattr(T, "fori_loop", python_loop)
        return (fft.irfft2(loop(0, steps, step, fft.rfft2(start))) ** 2).sum()

    if is_jax:
        norm = T.jit(lambda x: T.numpy.linalg.norm(T.grad(enstrophy)(x)))
        return lambda: norm(start).block_until_ready()
    return lambda: T.autograd.grad(enstrophy(start.requires_grad_()), start)[0].norm()
