import ctypes
import os
import platform
import tempfile

import pytest

import compiled_grad as cg
from compiled_grad.core.devices import is_present
from compiled_grad.ir.errors import Error
from compiled_grad.runtime.device import device

_M_PERTURB, _POISON = -6, 165


def pytest_configure():
    """Freed memory is filled, here and in the processes that tests start, so that any use of it shows."""
    if platform.libc_ver()[0] == "glibc":
        os.environ["MALLOC_PERTURB_"] = str(_POISON)
        ctypes.CDLL(None).mallopt(_M_PERTURB, _POISON)


@pytest.fixture(scope="session", autouse=True)
def temporary_cache():
    """Every run compiles afresh, and leaves the user's cache alone."""
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("COMPILED_GRAD_CACHE", folder)
        yield


@pytest.fixture(scope="session", autouse=True)
def two_threads():
    """`scripts/test` gives other libraries one each, but our kernels must be tested shared."""
    cg.set_num_threads(2)


@pytest.fixture(autouse=True)
def seeded():
    """A test draws the same numbers whichever tests ran before it."""
    cg.manual_seed(0)


@pytest.fixture(scope="session", params=["cpu", "vulkan", *["cuda"] * is_present("cuda")])
def target(request):
    if request.param == "vulkan":
        try:
            device("vulkan")
        except Error as error:
            required = os.environ.get("COMPILED_GRAD_REQUIRE_VULKAN") == "1"
            (pytest.fail if required else pytest.skip)(error.message)
    return request.param


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Vulkan's tests come last: once a software device is open, it keeps a core busy for good."""
    items.sort(key=lambda item: "vulkan" in item.name)
