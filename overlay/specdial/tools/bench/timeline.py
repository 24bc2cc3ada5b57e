"""One trace for the picture. Asking for the mode takes a server's time, so it enters no ratio."""

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from specdial.control.status import by_rank
from specdial.tools.bench import bursts
from specdial.tools.bench.records import Figures, Timeline
from specdial.tools.bench.targets import Target
from specdial.tools.bench.traffic import Traffic

Reading = tuple[float, dict[str, Any]]  # a time, and the switch's status if the server has one
GLANCE = 0.02  # seconds between looks at the traffic's clock


@contextlib.contextmanager
def _readings(target: Target, traffic: Traffic, every: float) -> Iterator[list[Reading]]:
    """A server without the switch is asked too, so that asking slows them all alike."""
    readings: list[Reading] = []
    done = threading.Event()

    def read() -> None:
        state = by_rank(target.client.call("/server_info")["internal_states"])[0]
        readings.append((traffic.now(), state.get("specdial", {})))

    def keep_reading() -> None:
        while not done.wait(GLANCE):
            if traffic.now() >= readings[-1][0] + every:
                read()

    read()
    with ThreadPoolExecutor(1) as pool:
        reader = pool.submit(keep_reading)
        try:
            yield readings
        finally:
            done.set()
    reader.result()
    read()


def modes(readings: list[Reading], start: float) -> list[list[float]]:
    """A spell without a decode step, such as a long prefill, takes the mode that follows it."""
    found = []
    for (_, before), (moment, after) in itertools.pairwise(readings):
        on, off = (after.get(n, 0) - before.get(n, 0) for n in ("speculative_steps", "plain_steps"))
        if on + off:
            found.append([round(moment - start, 3), round(on / (on + off), 2), after["depth"]])
    return found


def record(
    target: Target, traffic: Traffic, every: float, trace: Callable[[], Figures]
) -> Timeline:
    """`trace` runs on `traffic`, and the mode is read `every` so many of its seconds."""
    with _readings(target, traffic, every) as readings:
        figures = trace()
    start = traffic.streams[0].times[0]
    changes = bursts.in_flight(traffic.streams)
    return {
        "phases": figures["phases"],
        "load": [[round(moment - start, 3), count] for moment, count in changes],
        "modes": modes(readings, start),
    }
