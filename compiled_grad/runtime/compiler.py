"""Run IREE's compiler, in a process of its own so that a crash there is an error here."""

import contextlib
import importlib.metadata
import importlib.util
import re
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from ..ir.context import Location, here
from ..ir.errors import CompilerError
from ..passes.target import Target
from . import disk_cache, team
from .denormals import Mode, keep_denormals
from .rounding import round_each_op
from .stack import probe_frames

_FLAGS = (
    "--iree-vm-bytecode-module-strip-source-map",
    "--iree-llvmcpu-debug-symbols=false",
    "--iree-llvmcpu-stack-allocation-limit=131072",  # a product keeps up to 100 KiB there
    "--verify=false",  # after each pass, which takes up to half of a run. Each still verifies what it parses.
)
FIRST_RUN = "--compile-from=stream", "--compile-to=executable-targets"
_FRAMES = "--pass-remarks-analysis=prolog"  # LLVM then reports the stack that each function takes
_PATIENCE = 5  # seconds, after which a person watching is told that a compile is under way
_SOURCE_LINE = re.compile(r' loc\("[^"]*":\d+:0\)$', re.MULTILINE)
_EDITS = disk_cache.digest_of_sources("runtime")  # which say what happens between the compiler's two runs


class Backend(NamedTuple):
    """A target, as our passes and IREE's compiler are told of it."""

    name: str
    machine: Target
    device: str  # an MLIR attribute
    flags: tuple[str, ...]
    architecture: str = ""  # of a CPU, or of AMD's GPU
    denormals: Mode = "flushed"  # on a CPU


class Output(NamedTuple):
    """What a run of IREE's compiler gives."""

    data: bytes
    stack_bytes: int  # the largest frame of any code for a CPU


@cache
def _program() -> tuple[Path, str]:
    """The binary itself: the wheel's launcher would import all of MLIR's Python bindings first."""
    spec = importlib.util.find_spec("iree.compiler")
    if spec is None or spec.origin is None:
        raise CompilerError("IREE's compiler is not installed", help="pip install iree-base-compiler")
    path = Path(spec.origin).parent / "_mlir_libs" / "iree-compile"
    return path, importlib.metadata.version("iree-base-compiler")


def version() -> str:
    return _program()[1]


def settings(backend: Backend) -> tuple[str, ...]:
    """All that decides the compiler's output, besides its input."""
    return version(), _EDITS, backend.denormals, *_FLAGS, *backend.flags


def compile_mlir(mlir: str, backend: Backend, shared: Collection[str] = (), until: str = "end") -> Output:
    """The kernels named in `shared` will run on the team of threads. `until` is one of IREE's phases."""
    # Source lines only label errors, so moving code around in a file costs no compile.
    key = disk_cache.key(_SOURCE_LINE.sub("", mlir), until, *sorted(shared), *settings(backend))
    return cached(key, lambda: _compile(mlir, backend, shared, until))


def _compile(mlir: str, backend: Backend, shared: Collection[str], until: str) -> Output:
    """IREE runs twice, and we edit its translated kernels in between."""
    flags = flags_for(backend)
    with _patience():
        mlir = _run(mlir, *flags, *FIRST_RUN).data.decode()
        mlir = probe_frames(round_each_op(mlir, backend.name), backend.architecture)
        mlir = keep_denormals(mlir, backend.architecture, backend.denormals)
        mlir = team.share_kernels(mlir, shared, backend.architecture)
        return _run(mlir, *flags, "--compile-from=executable-targets", f"--compile-to={until}")


def cached(key: str, compile: Callable[[], Output]) -> Output:
    """The output that the disk has under this key, or else a new one, which is saved there."""
    if entry := disk_cache.load(key):
        return Output(entry[8:], int.from_bytes(entry[:8]))
    output = compile()
    disk_cache.save(key, output.stack_bytes.to_bytes(8) + output.data)
    return output


def run_tool(name: str, *arguments: str, mlir: str = "") -> bytes:
    """Another program of the compiler's wheel."""
    command = [str(_program()[0].with_name(name)), *arguments]
    done = subprocess.run(command, input=mlir.encode(), capture_output=True)
    if done.returncode:
        raise _failure(mlir, done.returncode, done.stderr.decode(errors="replace"))
    return done.stdout


def flags_for(backend: Backend) -> tuple[str, ...]:
    return *_FLAGS, *backend.flags


def run_compiler(mlir: str, flags: Sequence[str]) -> Output:
    with _patience():
        return _run(mlir, *flags)


def describe_device(device: str, flags: Sequence[str]) -> bytes:
    """What IREE makes of a device under these flags. The user may have misspelt one, so no file is saved."""
    question = f"module {{ util.global public @device = {device} : !hal.device }}"
    return _run(question, *flags, "--compile-to=executable-sources", is_worth_saving=False).data


@contextlib.contextmanager
def _patience() -> Iterator[None]:
    notice = threading.Timer(_PATIENCE, _say_working, [here()])
    notice.start()
    try:
        yield
    finally:
        notice.cancel()


def _run(mlir: str, *flags: str, is_worth_saving: bool = True) -> Output:
    done = subprocess.run([_program()[0], "-", _FRAMES, *flags], input=mlir.encode(), capture_output=True)
    log = done.stderr.decode(errors="replace")
    if done.returncode:
        log = re.sub(r"(?m)^remark: .*\n", "", log)
        raise _failure(mlir if is_worth_saving else "", done.returncode, log)
    return Output(done.stdout, max(map(int, re.findall(r"(\d+) stack bytes", log)), default=0))


def _say_working(call: Location) -> None:
    if sys.stderr.isatty() or "ipykernel" in sys.modules:
        print(f"compiled_grad: still compiling for {call}", file=sys.stderr)


def _failure(mlir: str, status: int, log: str) -> CompilerError:
    help = "this is a bug in compiled_grad or IREE"
    if mlir:
        with tempfile.NamedTemporaryFile(prefix="compiled-grad-", suffix=".mlir", delete=False) as saved:
            saved.write(mlir.encode())
        help += f"; the MLIR was saved to {saved.name}"
    reported = re.search(r"^(.+):(\d+):\d+: error: (.*)", log, re.MULTILINE)
    ending = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    reason = reported[3] if reported else next(iter(log.splitlines()), str(ending))
    location = _source_location(mlir, reported[1], int(reported[2])) if reported else None
    places = [(location, "in the code for this line")] if location else []
    return CompilerError(
        f"IREE {'crashed on' if status < 0 else 'refused'} the module: {reason[:500]}", *places, help=help
    )


def _source_location(mlir: str, file: str, line: int) -> Location | None:
    """IREE names the user's line, or one of the MLIR. There, a kernel's source line follows its last op."""
    if file != "<stdin>":
        return Location(file, line)
    found = re.search(r'loc\("([^"]*)":(\d+):0\)', "\n".join(mlir.splitlines()[line - 1 :]))
    if found is None:
        return None
    path = re.sub(rb"\\([0-9A-F]{2})", lambda escape: bytes.fromhex(escape[1].decode()), found[1].encode())
    return Location(path.decode(), int(found[2]))
