"""Code that was written for PyTorch runs as it is, on wrappers of our tensors. Only this imports it."""
