"""Train a classifier of points, and export it to model.vmfb with a batch of new data for fine-tuning."""

import numpy as np

import compiled_grad as cg
import compiled_grad.nn.functional as F
from compiled_grad import nn

cg.manual_seed(0)
random = np.random.default_rng(0)
model = nn.Sequential(nn.Linear(2, 64), nn.Tanh(), nn.Linear(64, 3))
optimizer = cg.optim.AdamW(model.parameters(), lr=0.02)


def batch(turn):
    """Points around three centres on a circle, and the number of each point's centre."""
    labels = random.integers(0, 3, 128)
    angles = 2 * np.pi * labels / 3 + turn
    points = np.stack([np.cos(angles), np.sin(angles)], 1) + random.normal(0, 0.2, (128, 2))
    return points.astype(np.float32), labels


@cg.compile
def train_step(x, y):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
    return loss


def predict(x):
    return model(x).argmax(1)


for _ in range(30):
    loss = train_step(*batch(turn=0))
print(f"loss {loss.item():.4f}")

x, y = batch(turn=1.5)  # where the module will run, the centres have moved
cg.export("model.vmfb", {"train_step": (train_step, (x, y)), "predict": (predict, (x,))})
np.save("x.npy", x)
np.save("y.npy", y)
