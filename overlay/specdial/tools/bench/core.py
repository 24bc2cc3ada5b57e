"""CPU servers that run at the same time on one core, each timed by its own processor clock.

The kernel lets them take turns every few milliseconds, so a slow spell of the machine hits all
alike. Time in which a server is idle does not count.
"""

import os
import re
import time
from collections.abc import Callable

import psutil

from specdial.errors import SpecdialError
from specdial.tools.bench.flags import Options

RANKS = re.compile(r"--((tp|dp|pp|ep)(-size)?|(tensor|data|pipeline|expert)-parallel-size)")


def check(options: Options, in_turn: bool) -> None:
    """Threads and ranks wait for each other busily, which on one core would count as work."""
    if in_turn or options.get("--device") != ["cpu"]:
        raise SpecdialError("--side-by-side needs --device cpu, and excludes --in-turn.")
    several = [name for name, value in options.items() if RANKS.fullmatch(name) and value != ["1"]]
    several += ["OMP_NUM_THREADS"] * (os.environ.get("OMP_NUM_THREADS", "1") != "1")
    if several:
        raise SpecdialError(f"--side-by-side gives a server one thread. Set {several[0]} to 1.")


def _clock_id(pid: int) -> int:
    """What clock_getcpuclockid gives on Linux. Python has that only for its own threads."""
    return ~pid << 3 | 2


def share(pid: int) -> Callable[[], float]:
    """Moves a server to the shared core, and returns its clock."""
    parent, core = psutil.Process(pid), {max(os.sched_getaffinity(0))}
    processes = [parent, *parent.children(recursive=True)]
    for process in processes:
        for thread in process.threads():
            os.sched_setaffinity(thread.id, core)
    spent = dict.fromkeys((_clock_id(process.pid) for process in processes), 0.0)

    def clock() -> float:
        for each in spent:
            try:
                spent[each] = time.clock_gettime(each)
            except OSError:  # it has ended, and keeps the time that it had
                continue
        return sum(spent.values())

    if not clock():
        raise SpecdialError("This system has no processor clocks to read. Drop --side-by-side.")
    return clock
