"""Decides, from the number of requests, whether a step speculates."""

from typing import NamedTuple


class Decision(NamedTuple):
    speculate: bool
    reason: str


class ThresholdPolicy:
    """Off above `threshold` requests; once off, on again at `resume` or fewer."""

    def __init__(self, threshold: int, resume: int | None = None) -> None:
        self.threshold = threshold
        self.resume = threshold if resume is None else resume
        self._limit = threshold

    def decode(self, requests: int) -> Decision:
        speculate = requests <= self._limit
        self._limit = self.threshold if speculate else self.resume
        if speculate:
            return Decision(
                True, f"batch of {requests} is within the threshold of {self.threshold}"
            )
        if requests > self.threshold:
            return Decision(
                False, f"batch of {requests} is above the threshold of {self.threshold}"
            )
        return Decision(
            False, f"batch of {requests} is above the resume threshold of {self.resume}"
        )

    def prefill(self, running: int, admitted: int) -> bool:
        """Whether the decode step after this prefill would speculate."""
        if running <= self.resume:  # load can fall that far with no decode step to see it
            self._limit = self.threshold
        return running + admitted <= self._limit
