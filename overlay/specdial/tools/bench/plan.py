"""What a run will measure."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from specdial.tools.bench.variants import NAMES

PARTS = ("sweep", "trace", "hover", "cross-check", "resume", "timeline", "cached")
USUAL_PARTS = tuple(part for part in PARTS if part != "cached")
SCHEDULED = ("rate", "arrivals")  # the parts that --rate and --arrivals add
LIVE_PARTS = tuple(part for part in USUAL_PARTS if part not in ("hover", "resume"))
TAKING_PART = {
    **dict.fromkeys(("sweep", "trace", "cached", *SCHEDULED), NAMES),
    "hover": ("plain", "threshold", "always"),
    "timeline": ("auto", "plain", "off", "threshold", "on", "always"),
    "cross-check": ("plain", "off"),  # Their time for a token does not depend on the text.
}


@dataclass(frozen=True)
class Plan:
    parts: list[str]
    loads: list[int]
    trace: list[int]  # quiet and busy
    hover: int | None  # the threshold
    pairs: int
    seconds: float
    trace_seconds: float
    warm_up: float
    tokens: int
    temperature: float
    cold: bool  # whether the cache is flushed before each burst of uncached prompts
    side_by_side: bool = False
    answers: int | None = None  # for each client in a burst; else as many as fit the seconds
    ignore_eos: bool = False
    rates: list[float] = field(default_factory=list)
    rate_scales: list[float] = field(default_factory=list)  # of the file of arrivals
    arrival_seconds: float = 30

    def points(self) -> list[tuple[str, float]]:
        """Each part, with the largest load that it reaches, or else its rate or its scale."""
        points: list[tuple[str, float]] = [("sweep", load) for load in self.loads]
        quiet, busy = self.trace
        if quiet < busy:
            points += [("trace", busy), ("timeline", busy)]
        points += [("cached", load) for load in self.loads]
        if self.hover:
            points.append(("hover", self.hover + 1))
        return [
            *(point for point in points if point[0] in self.parts),
            *(("rate", rate) for rate in self.rates),
            *(("arrivals", scale) for scale in self.rate_scales),
        ]

    def taking_part(self, largest: Mapping[str, float]) -> dict[tuple[str, float], list[str]]:
        """Who runs each point, of variants that can each hold a `largest` load."""
        return {
            (part, load): [
                name
                for name in NAMES
                if name in TAKING_PART[part] and self.requests(part, load) <= largest.get(name, 0)
            ]
            for part, load in self.points()
        }

    def guess(self, part: str) -> float:
        """The seconds of one burst, before any has run. A trace has two halves."""
        if part in SCHEDULED:
            return 1.2 * self.arrival_seconds
        traces = {"trace": 2.2, "timeline": 2.2, "hover": 1}
        return traces[part] * self.trace_seconds if part in traces else self.seconds

    def requests(self, part: str, load: float) -> int:
        """How many a server must run at once. Arrivals beyond the largest of `loads` may queue."""
        return self.loads[-1] if part in SCHEDULED else int(load)

    @property
    def batches(self) -> list[int]:
        """The sizes that the run will meet, in order."""
        sizes = {self.requests(*point) for point in self.points()}
        parts = {part for part, _ in self.points()}
        if parts & {"trace", "timeline"}:
            sizes.add(self.trace[0])
        if parts & set(SCHEDULED):
            sizes.update(self.loads)
        return sorted(sizes or self.loads)

    @property
    def largest(self) -> int:
        return self.batches[-1]
