"""distilgpt2 and ResNet-18 from `examples/`, with random weights, in any library with PyTorch's spelling.

Each builder takes the library, and returns a function of no arguments whose result is one number.
"""

import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from workloads import normal

EXAMPLES = Path(__file__).parent.parent / "examples"


def example_model(T: Any, file: str, name: str) -> Any:
    """The example's own source, with `T` for the library that it imports."""
    modules = {"": T, ".nn": T.nn, ".nn.functional": T.nn.functional}
    with mock.patch.dict(sys.modules, {f"compiled_grad{path}": x for path, x in modules.items()}):
        model = runpy.run_path(str(EXAMPLES / file))[name]()
    rng = np.random.default_rng(0)
    with T.no_grad():
        for key, param in model.named_parameters():
            is_gain = param.ndim == 1 and key.endswith("weight")
            param.copy_(T.tensor(is_gain + normal(rng, *param.shape, scale=0.02)))
    return model


def training(T: Any, model: Any, inputs: np.ndarray, labels: np.ndarray) -> Callable[[], Any]:
    optimizer = T.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
    x, y = T.tensor(inputs), T.tensor(labels)

    def step():
        optimizer.zero_grad()
        loss = T.nn.functional.cross_entropy(model(x).flatten(0, -2), y.flatten())
        loss.backward()
        optimizer.step()
        return loss

    return step


def gpt2_tuning(T: Any, batch: int = 2, length: int = 64) -> Callable[[], Any]:
    tokens = np.random.default_rng(0).integers(0, 50257, (2, batch, length))
    return training(T, example_model(T, "gpt2.py", "GPT2"), *tokens)


def gpt2_token(T: Any, length: int = 64) -> Callable[[], Any]:
    """One step of generation, with a cache of keys and values."""
    model, rng = example_model(T, "gpt2.py", "GPT2"), np.random.default_rng(0)
    caches = [T.tensor(normal(rng, 2, 1, 12, length, 64)) for _ in model.h]
    token, position = T.tensor([[464]]), T.tensor(length - 1)

    def step():
        with T.no_grad():
            return model(token, position, caches)[0, 0].argmax()

    return step


def resnet18(T: Any, batch: int = 8, size: int = 224) -> Callable[[], Any]:
    rng = np.random.default_rng(0)
    pictures, labels = normal(rng, batch, 3, size, size), rng.integers(0, 1000, batch)
    return training(T, example_model(T, "resnet18.py", "ResNet18"), pictures, labels)


MODELS = {model.__name__: model for model in (gpt2_tuning, gpt2_token, resnet18)}
