"""Find how a wave's speed varies along a string, by gradient descent through the solver, and plot it."""

import argparse

from matplotlib.figure import Figure
from tqdm import trange

import compiled_grad as torch

POINTS, TIMES = 48, 64
SENSORS = slice(2, None, 4)  # the points that are measured


def solve(speed):
    """The displacement at each time and point, after a pluck. A speed is in points a step, and below 1."""
    history = torch.zeros(TIMES, POINTS)
    history[:2, 1:-1] = torch.exp(-(torch.linspace(-8, 16, POINTS - 2) ** 2) / 2)
    for t in range(2, TIMES):
        before, now = history[t - 2], history[t - 1]
        curvature = now[:-2] - 2 * now[1:-1] + now[2:]
        history[t, 1:-1] = 2 * now[1:-1] - before[1:-1] + speed**2 * curvature
    return history


def true_speed():
    """A slow stretch, right of the middle."""
    return 0.8 - 0.25 * torch.exp(-(torch.linspace(-6, 4, POINTS - 2) ** 2) / 2)


def misfit(speed, measured):
    """The sensors are too few to fix every speed, so a rough answer is penalized."""
    return (solve(speed)[:, SENSORS] - measured).square().mean() + 1e-2 * speed.diff().square().mean()


def fit(measured, steps):
    speed = torch.full((POINTS - 2,), 0.75, requires_grad=True)
    optimizer = torch.optim.Adam([speed], lr=0.01)

    @torch.compile
    def fit_step():
        optimizer.zero_grad()
        loss = misfit(speed, measured)
        loss.backward()
        optimizer.step()
        with torch.no_grad():
            speed.clamp_(0.1, 0.95)  # where the solver is stable
        return loss

    losses = [fit_step().item() for _ in trange(steps)]
    return speed.detach(), losses


def save_plot(speed, losses, path):
    figure = Figure(figsize=(12, 3.5), layout="constrained")
    wave, speeds, progress = figure.subplots(1, 3)
    wave.imshow(solve(speed).numpy(), cmap="RdBu", vmin=-1, vmax=1, origin="lower", aspect="auto")
    wave.set(title="The fitted wave", xlabel="point", ylabel="time")
    speeds.plot(range(1, POINTS - 1), true_speed().numpy(), label="true")
    speeds.plot(range(1, POINTS - 1), speed.numpy(), ".", label="fitted")
    speeds.set(title="Speed", xlabel="point")
    speeds.legend()
    progress.semilogy(losses)
    progress.set(title="Loss", xlabel="step")
    figure.savefig(path)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--output", default="stencil.png")
    options = parser.parse_args(arguments)
    speed, losses = fit(solve(true_speed())[:, SENSORS], options.steps)
    save_plot(speed, losses, options.output)
    print(f"saved {options.output}\nlargest error in speed {(speed - true_speed()).abs().max().item():.4f}")


if __name__ == "__main__":
    main()
