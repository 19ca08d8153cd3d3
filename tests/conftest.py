import contextlib
import ctypes
import gc
import importlib.util
import os
import platform
import re
import sys
import tempfile

import pytest
from gpu import drivers
from interpreted import interpreted

import compiled_grad as cg
from compiled_grad.core.devices import is_present
from compiled_grad.ir.errors import Error
from compiled_grad.runtime.device import _device, device

_M_PERTURB, _POISON = -6, 165
HAS_GPU = is_present("cuda")
pytest_plugins = [] if importlib.util.find_spec("torch") else ["without_pytorch"]


def pytest_configure():
    """Freed memory is filled, here and in the processes that tests start, so that any use of it shows."""
    if platform.libc_ver()[0] == "glibc":
        os.environ["MALLOC_PERTURB_"] = str(_POISON)
        ctypes.CDLL(None).mallopt(_M_PERTURB, _POISON)


def pytest_collection_finish():
    """The millions of objects that the tests' imports made would slow each collection of garbage."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def surroundings(tmp_path_factory):
    """Every run compiles afresh, and leaves the user's cache and temporary folder alone."""
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("COMPILED_GRAD_CACHE", folder)
        patch.setattr(tempfile, "tempdir", str(tmp_path_factory.mktemp("tmp")))  # for a failed compile's MLIR
        for name, value in drivers.quiet_vulkan(tmp_path_factory.mktemp("vulkan")).items():
            patch.setenv(name, value)
        yield


@pytest.fixture(scope="session", autouse=True)
def two_threads():
    """`scripts/test` gives other libraries one each, but our kernels must be tested shared."""
    cg.set_num_threads(2)


@pytest.fixture(autouse=True)
def seeded():
    """A test draws the same numbers, and rounds them alike, whichever tests ran before it."""
    cg.manual_seed(0)
    cg.set_float32_matmul_precision("highest")


@pytest.fixture
def without_iree(request):
    """NumPy runs what the test compiles, unless its name has the word "natively"."""
    with contextlib.nullcontext() if "natively" in request.node.name else interpreted():
        yield


@pytest.fixture(scope="session")
def cuda_environment(tmp_path_factory):
    return drivers.load_cuda(tmp_path_factory.mktemp("cuda"))


@pytest.fixture
def stand_in(request, monkeypatch):
    """For this test, "cuda" is IREE's own driver over an interpreter of PTX. Other tests see no GPU."""
    if HAS_GPU:
        pytest.skip("NVIDIA's own driver is loaded")
    if sys.platform != "linux":
        pytest.skip("the stand-in for CUDA's driver needs Linux")
    for name, value in request.getfixturevalue("cuda_environment").items():
        monkeypatch.setenv(name, value)
    yield
    _device.cache_clear()


@pytest.fixture(params=["cpu", "vulkan", "cuda"])
def target(request):
    if request.param == "cuda" and not HAS_GPU:
        request.getfixturevalue("stand_in")
    if request.param == "vulkan":
        try:
            device("vulkan")
        except Error as error:
            required = os.environ.get("COMPILED_GRAD_REQUIRE_VULKAN") == "1"
            (pytest.fail if required else pytest.skip)(error.message)
    return request.param


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """A kernel's fault must show in the test that queued it."""
    try:
        return (yield)
    finally:
        cg.cuda.synchronize()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(call):
    """The interpreter of PTX and Vulkan's validation layer can only print what they find."""
    report = yield
    output = report.capstdout + report.capstderr
    if report.passed and call.when == "call" and (drivers.FAULT in output or "Validation Error" in output):
        report.outcome, report.longrepr = "failed", "a GPU would have faulted: see the captured output"
    return report


def _is_slow(item):
    """`slow("cuda")` marks only the cases whose ids have that pattern. A real GPU is quick."""
    case = item.name.partition("[")[2]
    patterns = ("".join(marker.args) for marker in item.iter_markers("slow"))
    return any(re.search(pattern, case) for pattern in patterns) and not (HAS_GPU and "cuda" in case)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Vulkan's tests come last: once its device is open, the process has the driver's threads for good."""
    if os.environ.get("COMPILED_GRAD_FULL") != "1":
        items[:] = [item for item in items if not _is_slow(item)]
    items.sort(key=lambda item: "vulkan" in item.name)
