"""Compiled modules on disk. The cache only saves time, so a folder that cannot be used is no error."""

import contextlib
import hashlib
import os
import tempfile
from importlib import import_module
from pathlib import Path

MAX_BYTES = 1 << 30
_DIGEST_BYTES = 32


def folder() -> Path:
    import platformdirs  # here, so that loading an exported module does not need it

    return Path(os.environ.get("COMPILED_GRAD_CACHE") or platformdirs.user_cache_dir("compiled_grad"))


def key(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()


def digest_of_sources(*packages: str) -> str:
    """A hash of some of our packages. Take it on import, since files may change under a running process."""
    folders = (import_module(f"..{name}", __package__).__path__[0] for name in packages)
    paths = (path for folder in folders for path in Path(folder).rglob("*.*"))
    files = sorted(path for path in paths if path.suffix in (".py", ".mlir"))
    return hashlib.sha256(b"\0".join(map(Path.read_bytes, files))).hexdigest()


def load(key: str) -> bytes | None:
    """None unless the entry is there and whole: IREE would run a module that is a little too short."""
    path = folder() / f"{key}.module"
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    module = entry[_DIGEST_BYTES:]
    return module if hashlib.sha256(module).digest() == entry[:_DIGEST_BYTES] else None


def save(key: str, module: bytes) -> None:
    with contextlib.suppress(OSError):
        folder().mkdir(parents=True, exist_ok=True)
        partial = tempfile.NamedTemporaryFile(dir=folder(), suffix=".module", delete=False)  # noqa: SIM115
        try:
            with partial:
                partial.write(hashlib.sha256(module).digest() + module)
            os.replace(partial.name, folder() / f"{key}.module")
        finally:
            Path(partial.name).unlink(missing_ok=True)
        _evict()


def _evict() -> None:
    """Drop the least recently used entries, and so in time what a killed process left behind."""
    entries = sorted(
        ((path.stat(), path) for path in folder().glob("*.module")), key=lambda entry: -entry[0].st_mtime
    )
    total = 0
    for status, path in entries:
        total += status.st_size
        if total > MAX_BYTES:
            path.unlink(missing_ok=True)
