"""Teach a ConvLSTM to predict bouncing shapes, and save a picture of true and predicted frames."""

import argparse

import numpy as np
from PIL import Image
from tqdm import trange

import compiled_grad as torch
import compiled_grad.nn.functional as F
from compiled_grad import nn

SIZE, PAST, FUTURE = 16, 4, 4


class Cell(nn.Module):
    """An LSTM whose gates are dilated convolutions, with peepholes and layer norm."""

    def __init__(self, channels, hidden, size, dilation):
        super().__init__()
        self.gates = nn.Conv2d(channels + hidden, 4 * hidden, 3, padding=dilation, dilation=dilation)
        self.norm = nn.LayerNorm([4 * hidden, size, size])
        self.peepholes = nn.Parameter(torch.zeros(3, hidden, size, size))

    def initial_state(self, batch, height, width):
        device = next(self.parameters()).device
        return [torch.zeros(batch, self.peepholes.shape[1], height, width, device=device) for _ in range(2)]

    def forward(self, x, state):
        h, c = state
        i, f, g, o = self.norm(self.gates(torch.cat([x, h], axis=1))).chunk(4, dim=1)
        c = torch.sigmoid(f + self.peepholes[0] * c) * c + torch.sigmoid(i + self.peepholes[1] * c) * g.tanh()
        return torch.sigmoid(o + self.peepholes[2] * c) * c.tanh(), c


class Forecaster(nn.Module):
    """Encodes the past frames into its cells' states, then decodes by reading back its own predictions."""

    def __init__(self, channels=1, hidden=16, size=SIZE):
        super().__init__()
        self.cells = nn.ModuleList([Cell(channels, hidden, size, 1), Cell(hidden, hidden, size, 2)])
        self.head = nn.Conv2d(hidden, channels, 1)

    def forward(self, video, future):
        batch, channels, height, width, past = video.shape
        states = [cell.initial_state(batch, height, width) for cell in self.cells]
        preds = torch.zeros(batch, channels, height, width, future, device=next(self.parameters()).device)
        for t in range(past + future - 1):
            x = video[..., t] if t < past else preds[..., t - past]
            for i, cell in enumerate(self.cells):
                x, _ = states[i] = cell(x, states[i])
            if t >= past - 1:
                preds[..., t - past + 1] = self.head(x).sigmoid()
        return preds


def bouncing_shapes(rng, count):
    """Videos of a square or a disc, as [video, channel, row, column, time]."""
    radius, span = 2.2, SIZE - 5
    start, speed = rng.uniform(0, span, (2, count, 1)), rng.choice([-1.5, -1, 1, 1.5], (2, count, 1))
    centre = 2 + span - np.abs((start + speed * np.arange(PAST + FUTURE)) % (2 * span) - span)
    down, across = np.abs(np.mgrid[:SIZE, :SIZE][:, None, :, :, None] - centre[:, :, None, None])
    distance = np.where(rng.random((count, 1, 1, 1)) < 0.5, np.maximum(down, across), np.hypot(down, across))
    return torch.tensor(np.clip(radius + 0.5 - distance, 0, 1)[:, None], dtype=torch.float32)


def save_picture(true, predicted, path):
    """For each video a row of true frames, and under it the same row with the model's future."""
    rows = torch.stack([true, torch.cat([true[..., :PAST], predicted], -1)], 1)[:, :, 0].flatten(0, 1).numpy()
    framed = np.pad(rows, [(0, 0), (1, 0), (1, 0), (0, 0)], constant_values=0.4)
    pixels = framed.transpose(0, 1, 3, 2).reshape(len(rows) * (SIZE + 1), -1).repeat(4, 0).repeat(4, 1)
    Image.fromarray((pixels * 255).astype(np.uint8)).save(path)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--output", default="convlstm.png")
    options = parser.parse_args(arguments)
    torch.manual_seed(0)
    rng, model = np.random.default_rng(0), Forecaster()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)

    @torch.compile
    def train_step(video):
        optimizer.zero_grad()
        loss = F.mse_loss(model(video[..., :PAST], FUTURE), video[..., PAST:])
        loss.backward()
        optimizer.step()
        return loss

    for step in (bar := trange(options.steps)):
        optimizer.param_groups[0]["lr"] = 1e-2 * min(1, 2 * (1 - step / options.steps))
        bar.set_postfix(loss=f"{train_step(bouncing_shapes(rng, 8)).item():.4f}", refresh=False)
    videos = bouncing_shapes(rng, 32)
    with torch.no_grad():
        predicted = torch.compile(model)(videos[..., :PAST], FUTURE)
    save_picture(videos[:4], predicted[:4], options.output)
    error, still = (
        F.mse_loss(x, videos[..., PAST:]).item() for x in (predicted, videos[..., [PAST - 1] * FUTURE])
    )
    print(f"saved {options.output}\nheld-out error {error:.4f}; repeating the last frame gives {still:.4f}")


if __name__ == "__main__":
    main()
