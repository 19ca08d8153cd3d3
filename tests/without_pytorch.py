"""A plugin for a Python that lacks PyTorch: each test is skipped where it first needs a missing package."""

import builtins
import sys
from unittest import mock

import pytest

_OPTIONAL = """
    PIL einops huggingface_hub hypothesis matplotlib mpi4py peft playwright safetensors scipy tensorboardX
    tokenizers torch tqdm transformers
""".split()  # noqa: SIM905


def _skip(package):
    pytest.skip(f"{package} is not installed", allow_module_level=True)


class _AbsentTorch:
    """What `import torch` gives at the top of a file, since some of its tests may not need it."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        _skip("torch")


class _LastFinder:
    def find_spec(self, name, path, target=None):
        if name in _OPTIONAL:
            _skip(name)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    def lenient(name, *args, real=builtins.__import__, **keywords):
        return _AbsentTorch() if name == "torch" else real(name, *args, **keywords)

    sys.meta_path.append(_LastFinder())
    with mock.patch("builtins.__import__", lenient):
        return (yield)
