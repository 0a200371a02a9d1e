"""The limits that a container or a batch system has put on this process."""

import contextlib
import pathlib
from collections.abc import Iterator

ROOT = pathlib.Path("/")


def cpu_quotas(root: pathlib.Path = ROOT) -> list[float]:
    """In cores."""
    found = _limits(root, "cpu", ("cpu.cfs_quota_us", "cpu.cfs_period_us"), ("cpu.max",))
    return [quota / period for quota, period in found if quota > 0]


def memory_limits(root: pathlib.Path = ROOT) -> list[int]:
    """In bytes."""
    return [limit for (limit,) in _limits(root, "memory", ("memory.limit_in_bytes",), ("memory.max",))]


def _limits(root: pathlib.Path, controller: str, v1: tuple[str, ...], v2: tuple[str, ...]) -> Iterator[list[int]]:
    """The numbers in these files, for this process's control group and each one above it."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for _, controllers, path in (line.split(":", 2) for line in memberships):
        if controllers and controller not in controllers.split(","):
            continue
        group = pathlib.PurePosixPath(path.lstrip("/"))
        for level in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / (controller if controllers else "") / level
            with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                text = " ".join((folder / name).read_text() for name in (v1 if controllers else v2))
                yield list(map(int, text.split()))
