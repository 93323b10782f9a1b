"""How much memory a run may use. A script sees only the machine's, unless a variable tells it of a lower limit."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

VARIABLE = "PLAINRL_MEMORY_BYTES"


def memory_limits(root: Path = Path("/")) -> Iterator[int]:
    """In bytes: the machine's memory, what Slurm has granted, and the limit of each control group above us."""
    yield psutil.virtual_memory().total
    per_node = int(os.environ.get("SLURM_MEM_PER_NODE", 0))
    per_cpu = int(os.environ.get("SLURM_MEM_PER_CPU", 0))
    if megabytes := per_node or per_cpu * int(os.environ.get("SLURM_CPUS_ON_NODE", 0)):
        yield megabytes * 2**20
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else []:
        group = Path(line.split(":", 2)[-1].lstrip("/"))
        for folder in (group, *group.parents):
            for name in (f"{folder}/memory.max", f"memory/{folder}/memory.limit_in_bytes"):  # versions 2 and 1
                with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                    yield int((root / "sys/fs/cgroup" / name).read_text())


def memory_variable() -> dict[str, str]:
    """For a script's environment. A value that the user has set stays."""
    return {VARIABLE: os.environ.get(VARIABLE) or str(min(memory_limits()))}
