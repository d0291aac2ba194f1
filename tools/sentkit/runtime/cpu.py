"""The CPU resources that are available to this process."""

import math
import os
import platform
import re
from pathlib import Path


def _read_optional_file(path: str) -> str:
    return Path(path).read_text(encoding="utf-8") if Path(path).is_file() else ""


def get_cpu_count() -> int:
    """Return the core count within the affinity mask and the cgroup quota. More threads than that are throttled."""
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cgroup_limit = _read_optional_file("/sys/fs/cgroup/cpu.max") or (
        _read_optional_file("/sys/fs/cgroup/cpu/cpu.cfs_quota_us")
        + _read_optional_file("/sys/fs/cgroup/cpu/cpu.cfs_period_us")
    )
    if quota := re.fullmatch(r"(\d+)\s(\d+)\s*", cgroup_limit):
        return min(core_count, math.ceil(int(quota[1]) / int(quota[2])))
    return core_count


def get_cpu_name() -> str:
    """Return the CPU model and the available core count, such as "AMD EPYC 9B45, 2 cores"."""
    match = re.search(r"model name\s*: (.+)", _read_optional_file("/proc/cpuinfo"))
    core_count = get_cpu_count()
    return f"{match[1] if match else platform.machine()}, {core_count} {'core' if core_count == 1 else 'cores'}"
