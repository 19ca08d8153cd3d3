"""What the tests of examples against PyTorch share."""

import inspect
import types

import pytest
from huggingface_hub import hf_hub_download


def download(repository, *names):
    """The files' paths. The test is skipped if they cannot be had."""
    try:
        return [hf_hub_download(repository, name) for name in names]
    except OSError as error:
        pytest.skip(f"cannot download {repository}: {error}")


def in_pytorch(example):
    """The example with its import changed back, and nothing compiled."""
    twin = types.ModuleType(example.__name__)
    source = inspect.getsource(example).replace("compiled_grad", "torch").replace("@torch.compile", "")
    exec(source, vars(twin))
    return twin
