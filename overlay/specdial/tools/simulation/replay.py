"""`simulate --arrivals`: `auto` and each fixed threshold, on the same requests."""

import bisect
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean

from specdial import tables
from specdial.control.settings import Settings
from specdial.errors import SpecdialError
from specdial.files.arrivals import Arrival, sampled
from specdial.tables import Column
from specdial.tools.simulation.profiles import Profile
from specdial.tools.simulation.queueing import CHUNK, Served, serve
from specdial.tools.simulation.server import GRAPH_SIZES, Server

COLUMNS = [
    Column("profile", "left", 22),
    Column("policy", "left", 19),
    Column("tok/s", width=9),
    Column("median ms/token", width=15),
    Column("p99 ms/token", width=13),
    Column("speculating", width=12),
]
ALWAYS = GRAPH_SIZES[-1]  # as a threshold
THRESHOLDS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
TIE = 0.995  # below its capacity a server's throughput is the trace's, whatever the policy
# The most work in one run, so that all of them together take well under a minute.
MOST_REQUESTS, MOST_TOKENS = 20_000, 500_000


def within_budget(arrivals: list[Arrival]) -> list[Arrival]:
    tokens = sum(each.output for each in arrivals)
    kept = sampled(arrivals, min(MOST_REQUESTS / len(arrivals), MOST_TOKENS / max(tokens, 1)))
    # A sample has at least one run of requests, which may be far too much if they are very long.
    work = list(itertools.accumulate(each.output + each.prompt // CHUNK for each in kept))
    if any(each.output > MOST_TOKENS for each in kept):
        raise SpecdialError(f"An answer has over {MOST_TOKENS:,} tokens. Check it, or add --whole.")
    return kept[: bisect.bisect_right(work, 4 * MOST_TOKENS)]


@dataclass(frozen=True)
class Comparison:
    profile: Profile
    auto: Served
    fixed: dict[int, Served]  # by threshold, 0 and ALWAYS among them

    @property
    def best(self) -> int:
        """The threshold with most throughput, and among ties the least mean time for a request."""
        most = max(served.throughput for served in self.fixed.values())
        tied = [size for size, served in self.fixed.items() if served.throughput >= TIE * most]
        return min(tied, key=lambda size: fmean(self.fixed[size].waits))

    def rows(self) -> Iterator[str]:
        policies = {
            "auto": self.auto,
            f"best threshold: {self.best}": self.fixed[self.best],
            "always on": self.fixed[ALWAYS],
            "never": self.fixed[0],
        }
        for name, served in policies.items():
            cells = (
                self.profile.name,
                name,
                f"{served.throughput:,.1f}",
                f"{1000 * served.time_per_token(50):,.1f}",
                f"{1000 * served.time_per_token(99):,.1f}",
                f"{fmean(depth > 0 for _, _, depth, _ in served.steps):.0%}",
            )
            yield tables.row(COLUMNS, cells, gap=1)


def compare(profile: Profile, arrivals: list[Arrival], noise: float, seed: int = 0) -> Comparison:
    if not any(each.output > 1 for each in arrivals):
        raise SpecdialError("No request has a second token, so nothing is decoded. Check the file.")

    def run(settings: Settings) -> Served:
        return serve(Server(profile, settings), arrivals, noise, seed)

    fixed = {size: run(Settings(size)) for size in (0, ALWAYS)}
    busiest = max(requests for served in fixed.values() for _, requests, _, _ in served.steps)
    # The first threshold that no batch passes is always-on, with less memory in graphs.
    fixed |= {size: run(Settings(size)) for size in THRESHOLDS if size < 2 * busiest}
    return Comparison(profile, run(Settings(auto=True)), fixed)
