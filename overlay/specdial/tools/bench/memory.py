"""How much memory a server holds, on the host and on the GPUs."""

import contextlib
import re
import subprocess
from pathlib import Path

import psutil

MIB = 1 << 20


def host_mib(pid: int) -> tuple[float, float]:
    """Of a process and its children: what they hold now with shared pages split between their
    users, and the sum of their largest resident sizes."""
    held = peak = 0.0
    with contextlib.suppress(psutil.Error):
        parent = psutil.Process(pid)
        for process in (parent, *parent.children(recursive=True)):
            with contextlib.suppress(psutil.Error, OSError):
                held += process.memory_full_info().pss / MIB
                status = Path(f"/proc/{process.pid}/status").read_text()
                peak += sum(map(int, re.findall(r"VmHWM:\s*(\d+)", status))) / 1024
    return held, peak


def free_host_mib() -> float:
    free = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError):  # a container's limit, unless that is "max"
        limit, used = (Path(f"/sys/fs/cgroup/memory.{name}") for name in ("max", "stat"))
        anonymous = re.findall(r"^anon (\d+)", used.read_text(), re.MULTILINE)
        free = min(free, int(limit.read_text()) - sum(map(int, anonymous)))
    return float(free / MIB)


def free_gpu_mib() -> list[float]:
    """For each GPU. In a container, nvidia-smi cannot say which process holds what."""
    query = ["nvidia-smi", "--query-gpu=memory.free", "--format=csv,noheader,nounits"]
    try:
        answer = subprocess.run(query, capture_output=True, text=True, timeout=60, check=True)
        return [float(line) for line in answer.stdout.split()]
    except (OSError, ValueError, subprocess.SubprocessError):
        return []
