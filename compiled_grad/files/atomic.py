"""Files that appear whole or not at all."""

import contextlib
import errno
import os
import secrets
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import IO, TypeAlias

PathLike: TypeAlias = str | os.PathLike[str]


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[IO[bytes]]:
    """A file to write, which has the old one's permissions, and takes its place only once it is whole."""
    if Path(path).exists() and not Path(path).is_file():  # a device or a pipe must not be replaced
        with open(path, "wb") as file:
            yield file
        return
    target = Path(path).resolve()
    partial = target.with_name(f".{secrets.token_hex(8)}.partial")
    exists = target.exists()
    mode = 0o600 if exists else 0o666  # whoever opens it early can go on reading
    try:
        if exists and not os.access(target, os.W_OK):
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            if exists:
                _copy_permissions(target, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        with contextlib.suppress(OSError):  # it is gone, or could not be made
            partial.unlink()


def _copy_permissions(source: Path, target: Path) -> None:
    old = source.stat()
    for owner, group in [(-1, old.st_gid), (old.st_uid, -1)] if hasattr(os, "chown") else ():
        with contextlib.suppress(OSError):  # only a member may choose the group, and only root the owner
            os.chown(target, owner, group)
    shutil.copystat(source, target)  # with the access control list
    if target.stat().st_gid != old.st_gid:
        target.chmod(stat.S_IMODE(old.st_mode) & ~stat.S_IRWXG)


def write_whole(path: PathLike, data: bytes) -> None:
    with replacing(path) as file:
        file.write(data)
