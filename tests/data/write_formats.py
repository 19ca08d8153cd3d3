"""Write a sample of each format that is new in this release: `python tests/data/write_formats.py`.

Released files stay as they are, so a new version of a format needs a new folder.
"""

from pathlib import Path

import numpy as np

import compiled_grad as cg

FOLDER = Path(__file__).with_name("format2")

model = cg.nn.Linear(2, 1)
model.load_state_dict({"weight": np.float32([[1, 2]]), "bias": np.float32([3])})
optimizer = cg.optim.SGD(model.parameters(), lr=0.5, momentum=0.5)
offsets = np.float32([10, 20, 30])


def predict(x):
    return model(x)[:, 0] + cg.as_tensor(offsets)[: x.size(0)]


def train_step(x):
    optimizer.zero_grad()
    loss = model(x).sum()
    loss.backward()
    optimizer.step()
    return {"loss": loss}


def pick(x, i):
    x[:, 1] = x[:, 0] * x[:, 1]
    return x[i].sum()


x, i = cg.ones(2, 2), cg.tensor(0)
FOLDER.mkdir(exist_ok=True)
graph = cg.trace(lambda x, i: (pick(x, i), x.softmax(1)), x, i)
(FOLDER / "graph.cg").write_text(str(graph), encoding="utf-8")
functions = {
    "predict": (predict, (x.clone().requires_grad_(),)),
    "train_step": (train_step, (x,)),
    "pick": (pick, (x, i)),
}
dynamic = {"x": {0: "batch"}}
cg.export(FOLDER / "module.vmfb", functions, grad=["predict"], dynamic=dynamic, special_sizes={"batch": [1]})
