"""Find a buried lens from the waves that cross it, by gradient descent through the solver, and plot it.

Backward keeps only a few states of the wave, and computes the others again.
"""

import argparse

from matplotlib.figure import Figure
from tqdm import trange

import compiled_grad as torch

SIZE, TIMES = 64, 300  # cells along each side, and time steps
BORDER = 10  # cells, in which the wave is damped away
PERIOD = 24  # of the source, in time steps
BACKGROUND = 0.5  # a speed is in cells a step, and stable below 0.7


def squared_distance(row, column):
    cells = torch.arange(SIZE)
    return (cells[:, None] - row) ** 2 + (cells - column) ** 2


def true_speed():
    return BACKGROUND - 0.06 * torch.exp(-squared_distance(0.45 * SIZE, 0.55 * SIZE) / 50)


def ring(field):
    """The cells just inside the border, where the receivers are."""
    inner = field[..., BORDER:-BORDER, BORDER:-BORDER]
    return torch.cat([inner[..., 0, :], inner[..., -1, :], inner[..., 0], inner[..., -1]], -1)


def record(speed, checkpoints=None):
    """What the receivers hear at each time, of a shot from the middle of each side."""
    near, middle, far = BORDER, SIZE // 2, SIZE - 1 - BORDER
    shots = [(near, middle), (far, middle), (middle, near), (middle, far)]
    sources = torch.stack([torch.exp(-squared_distance(*shot) / 2) for shot in shots])
    phase = (torch.pi * (torch.arange(TIMES) / PERIOD - 1.2)) ** 2
    depth = ((torch.arange(SIZE) - (SIZE - 1) / 2).abs() - (SIZE / 2 - BORDER)).clamp(min=0) / BORDER
    damping = 0.15 * (depth[:, None] ** 2 + depth**2)

    def step(state, push):
        before, now = state
        curvature = torch.zeros_like(now)
        curvature[:, 1:-1, 1:-1] = (
            now[:, :-2, 1:-1]
            + now[:, 2:, 1:-1]
            + now[:, 1:-1, :-2]
            + now[:, 1:-1, 2:]
            - 4 * now[:, 1:-1, 1:-1]
        )
        after = (2 * now - (1 - damping) * before + speed**2 * curvature + push * sources) / (1 + damping)
        return (now, after), ring(after)

    still, wavelet = torch.zeros_like(sources), (1 - 2 * phase) * torch.exp(-phase)
    return torch.scan(step, (still, still), wavelet, checkpoints=checkpoints)[1]


def misfit(speed, measured, checkpoints):
    """Relative to the signal. The waves cannot see details, so a rough answer is penalized."""
    roughness = speed.diff(dim=0).square().mean() + speed.diff(dim=1).square().mean()
    return (record(speed, checkpoints) - measured).square().sum() / measured.square().sum() + 10 * roughness


def fit(measured, steps, checkpoints):
    speed = torch.full((SIZE, SIZE), BACKGROUND, requires_grad=True)
    optimizer = torch.optim.Adam([speed], lr=0.004, eps=1e-4)

    @torch.compile
    def fit_step():
        optimizer.zero_grad()
        loss = misfit(speed, measured, checkpoints)
        loss.backward()
        optimizer.step()
        return loss

    losses = [fit_step().item() for _ in trange(steps)]
    return speed.detach(), losses


def save_plot(speed, losses, path):
    figure = Figure(figsize=(12, 3.5), layout="constrained")
    true, fitted, progress = figure.subplots(1, 3)
    for axes, field, title in ((true, true_speed(), "True speed"), (fitted, speed, "Fitted speed")):
        image = axes.imshow(field.numpy(), cmap="RdBu", vmin=BACKGROUND - 0.06, vmax=BACKGROUND + 0.06)
        axes.set(title=title)
    figure.colorbar(image, ax=fitted)
    progress.semilogy(losses)
    progress.set(title="Misfit", xlabel="step")
    figure.savefig(path)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--checkpoints", type=int, default=24, help=f"how many of the {TIMES} states to keep")
    parser.add_argument("--output", default="waveform_inversion.png")
    options = parser.parse_args(arguments)
    speed, losses = fit(torch.compile(record)(true_speed()), options.steps, options.checkpoints)
    save_plot(speed, losses, options.output)
    left = (speed - true_speed()).norm() / (BACKGROUND - true_speed()).norm()
    print(f"saved {options.output}\nerror in speed, relative to the first guess's: {left.item():.3f}")


if __name__ == "__main__":
    main()
