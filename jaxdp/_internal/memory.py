"""Refuse a job before it exhausts memory."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

lazy import psutil

from jaxdp._internal.devices import default_device

SURELY_FREE = 2**26  # bytes; asking the system takes longer than such a job
_MEMBERSHIP, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By the controllers that a line of the membership names: a folder, the files of the limit and the
# usage, and the entry for the page cache that would be given up first.
_VERSIONS = frozendict(
    {
        "": ("", "memory.max", "memory.current", "inactive_file"),
        "memory": (
            "memory",
            "memory.limit_in_bytes",
            "memory.usage_in_bytes",
            "total_inactive_file",
        ),
    }
)


def host_bytes() -> int:
    """The free memory of the machine, within the limits of a container or a Slurm job."""
    return max(0, min([psutil.virtual_memory().available, *_room_in_groups(), *_room_in_job()]))


def device_bytes() -> int:
    """The free memory of the default device."""
    stats = default_device().memory_stats()
    if stats and "bytes_limit" in stats:
        return stats["bytes_limit"] - stats["bytes_in_use"]
    return host_bytes()


def require_memory(size: float, what: str, advice: str, on_device: bool = False) -> None:
    """Raise MemoryError if `size` bytes are not free on the host, or on the default device."""
    if size > SURELY_FREE and size > (free := device_bytes() if on_device else host_bytes()):
        raise MemoryError(
            f"{what} needs {size / 2**30:,.1f} GiB, and {free / 2**30:,.1f} GiB is free; {advice}"
        )


def _room_in_groups() -> Iterator[int]:
    """In each of Linux's control groups around this process that has a limit."""
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers not in _VERSIONS:
            continue
        root, limit, usage, cache = _VERSIONS[controllers]
        own = Path(path.lstrip("/"))
        for folder in (_GROUPS / root / x for x in (own, *own.parents)):
            # A container may not show the folder, and "max" is no limit.
            with contextlib.suppress(OSError, ValueError, KeyError):
                room = int((folder / limit).read_text()) - int((folder / usage).read_text())
                entries = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                yield room + int(entries[cache])


def _room_in_job() -> Iterator[int]:
    """Slurm may watch a job's memory without a control group. Its sizes are in MiB."""
    with contextlib.suppress(KeyError, ValueError):
        size = int(os.environ.get("SLURM_MEM_PER_NODE", 0))
        size = size or int(os.environ["SLURM_MEM_PER_CPU"]) * int(os.environ["SLURM_CPUS_ON_NODE"])
        if size:
            yield size * 2**20 - psutil.Process().memory_info().rss
