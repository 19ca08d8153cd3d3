"""Find how a two-dimensional flow began from how it ends, through a spectral solver, and plot it."""

import argparse

from matplotlib.figure import Figure
from tqdm import trange

import compiled_grad as torch

POINTS, STEPS, DT, VISCOSITY = 48, 100, 0.02, 2e-3

ky, kx = torch.fft.fftfreq(POINTS, 1 / POINTS)[:, None], torch.fft.rfftfreq(POINTS, 1 / POINTS)
k2 = kx**2 + ky**2
resolved = (k2 < (POINTS / 3) ** 2).float()  # products of these waves leave no aliases among them
decay = torch.exp(-VISCOSITY * DT * k2)


def advection(spectrum):
    """How the flow moves its own vorticity."""
    stream = spectrum / k2.clamp(min=1)
    u, v, dx, dy = torch.fft.irfft2(
        1j * torch.stack([ky * stream, -kx * stream, kx * spectrum, ky * spectrum])
    )
    return -resolved * torch.fft.rfft2(u * dx + v * dy)


def step(t, spectrum):
    """Heun's method, with the viscosity solved exactly."""
    slope = advection(spectrum)
    return decay * (spectrum + DT / 2 * slope) + DT / 2 * advection(decay * (spectrum + DT * slope))


def solve(vorticity):
    """The Navier-Stokes equations on a periodic square."""
    return torch.fft.irfft2(torch.fori_loop(0, STEPS, step, resolved * torch.fft.rfft2(vorticity)))


def true_state():
    """Two vortices that will merge, and two that turn the other way."""
    x = torch.arange(POINTS) * (2 * torch.pi / POINTS)
    vortices = (2.4, 3.1, 5), (3.9, 3.1, 5), (1.2, 1.0, -5), (5.0, 5.2, -5)
    return sum(w * torch.exp(4 * ((x - a).cos() + (x[:, None] - b).cos() - 2)) for a, b, w in vortices)


def fit(measured, steps):
    state = measured.clone().requires_grad_()
    optimizer = torch.optim.Adam([state], lr=0.1)

    @torch.compile
    def fit_step():
        optimizer.zero_grad()
        loss = (solve(state) - measured).square().mean()
        loss.backward()
        optimizer.step()
        return loss

    losses = [fit_step().item() for _ in trange(steps)]
    return torch.fft.irfft2(resolved * torch.fft.rfft2(state.detach())), losses


def save_plot(fields, losses, path):
    figure = Figure(figsize=(14, 3.5), layout="constrained")
    *panels, progress = figure.subplots(1, 4)
    for panel, (title, field) in zip(panels, fields.items()):
        panel.imshow(field.numpy(), cmap="RdBu", vmin=-5, vmax=5, origin="lower", interpolation="bicubic")
        panel.set(title=title, xticks=[], yticks=[])
    progress.semilogy(losses)
    progress.set(title="Loss", xlabel="step")
    figure.savefig(path)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--output", default="spectral_flow.png")
    options = parser.parse_args(arguments)
    measured = solve(truth := true_state())
    state, losses = fit(measured, options.steps)
    save_plot(
        {"Measured at the end": measured, "Fitted start": state, "True start": truth}, losses, options.output
    )
    print(f"saved {options.output}\nrelative error of the start {(state - truth).norm() / truth.norm():.4f}")


if __name__ == "__main__":
    main()
