"""How long the host takes to launch a step that has no graph. No such step can be shorter."""

import math
import statistics
from collections import Counter, deque

from specdial.control.costs import ENOUGH_STEPS

RECENT = 9  # steps, so that their median is no stray reading of the clock


class LaunchTime:
    """It starts from a guess on the high side, and falls once such steps prove shorter."""

    def __init__(self, seconds: float) -> None:
        self.log_seconds = math.log(seconds) if seconds else -math.inf
        self.recent: deque[float] = deque(maxlen=RECENT)
        self.timed: Counter[int] = Counter()  # by range of batch sizes

    def learn(self, column: int, seconds: float) -> None:
        if seconds <= 0:
            return
        self.timed[column] += 1
        self.recent.append(math.log(seconds))
        if len(self.recent) >= ENOUGH_STEPS:
            self.log_seconds = min(self.log_seconds, statistics.median_high(self.recent))

    def is_open(self, column: int) -> bool:
        """Whether a step of this range may yet prove shorter."""
        return self.timed[column] < RECENT // 2 + 1
