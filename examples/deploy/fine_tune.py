"""Fine-tune the module that train.py wrote. This needs only IREE's runtime and NumPy."""

import numpy as np

from compiled_grad import load_module

module = load_module("model.vmfb")
x, y = np.load("x.npy"), np.load("y.npy")
print(f"accuracy before {np.mean(module.predict(x) == y):.2f}")

module.set_learning_rate(0.05)
for _ in range(10):
    print(f"loss {module.train_step(x, y):.6g}")
module.save_state("tuned.safetensors")

restored = load_module("model.vmfb", weights="tuned.safetensors")
print(f"accuracy after {np.mean(restored.predict(x) == y):.2f}")
