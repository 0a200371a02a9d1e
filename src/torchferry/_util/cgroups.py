"""Reads the CPU limit that a container or a batch system has put on this process, which `os.cpu_count` ignores."""

import contextlib
import pathlib
from collections.abc import Iterator

ROOT = pathlib.Path("/")


def cpu_quotas(root: pathlib.Path = ROOT) -> Iterator[float]:
    """Yields the number of cores that this process's control group, and each group above it, may use."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for _, controllers, path in (line.split(":", 2) for line in memberships):
        if controllers and "cpu" not in controllers.split(","):
            continue
        # Version 1 of cgroups has a tree for each controller. Version 2 has one tree, and names no controllers.
        tree, names = ("cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]) if controllers else ("", ["cpu.max"])
        group = pathlib.PurePosixPath(path.lstrip("/"))
        for level in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / tree / level
            with contextlib.suppress(OSError, ValueError):  # the file is missing, or the quota is "max"
                quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
                if quota > 0:
                    yield quota / period
