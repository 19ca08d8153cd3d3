"""How many cores this process can keep busy. A container may see all of a machine's, and get only a few."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_QUOTA_FILES = (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"])  # of cgroups 2 and 1


def usable_cores(root: Path = Path("/")) -> int:
    """A fraction of a core is dropped: threads that use up a quota are all stopped, in mid-kernel."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min([allowed, *_quotas(root)]))


def _quotas(root: Path) -> Iterator[int]:
    for folder in _control_groups(root):
        for names in _QUOTA_FILES:
            with contextlib.suppress(OSError):
                quota, period = " ".join((folder / name).read_text() for name in names).split()
                if quota.isdecimal():  # else "max" or -1
                    yield int(quota) // int(period)


def _control_groups(root: Path) -> Iterator[Path]:
    """Ours, and those around it. In a container, the top of the tree may be ours under another name."""
    listing = root / "proc/self/cgroup"
    for line in os.fsdecode(listing.read_bytes()).splitlines() if listing.exists() else ():
        _, controllers, group = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            path = PurePosixPath(group.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / part for part in (path, *path.parents))
