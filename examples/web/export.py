"""Write the model of index.html as WebAssembly. Then serve this folder, with `python -m http.server`."""

from pathlib import Path

import compiled_grad as cg
import compiled_grad.nn.functional as F
from compiled_grad import nn

cg.manual_seed(0)
model = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 3))
optimizer = cg.optim.AdamW(model.parameters(), lr=0.01)


def step(points, labels):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(points), labels)
    loss.backward()
    optimizer.step()
    return loss


def predict(points):
    return model(points).softmax(1)


points, labels = cg.zeros(16, 2), cg.zeros(16, dtype=cg.int64)
cg.export(
    Path(__file__).parent / "classifier",
    {"step": (step, (points, labels)), "predict": (predict, (points,))},
    dynamic={"points": {0: "count"}, "labels": {0: "count"}},
    emit="wasm",
)
