"""The accept length of recent steps, and a warning if it shows a misread draft."""

import logging
from collections import deque

logger = logging.getLogger("specdial")

NEAR_ONE = 1.1
# In verified requests. The first is short, to be prompt; later ones outlast any one hard request.
FIRST_WINDOW, LATER_WINDOW = 256, 4096
RECENT = 256  # verified requests. The last step of an answer alone would say nothing of the draft.


class RecentLength:
    def __init__(self) -> None:
        self.totals = deque([(0, 0)])  # verified requests and accepted tokens, at each reading

    def at(self, verified: int, accepted: int) -> float:
        """Since the latest reading that is RECENT or more behind these totals. 0 before any."""
        totals = self.totals
        if verified > totals[-1][0]:
            totals.append((verified, accepted))
        while len(totals) > 1 and verified - totals[1][0] >= RECENT:
            totals.popleft()
        first_verified, first_accepted = totals[0]
        return 1 + (accepted - first_accepted) / (verified - first_verified) if verified else 0


class AcceptanceWatch:
    """Warns once if the draft is hardly ever right, which is all that shows of a misread one."""

    def __init__(self) -> None:
        self.window, self.verified, self.accepted = FIRST_WINDOW, 0, 0
        self.warned = False

    def add(self, verified: int, accepted: int) -> None:
        self.verified += verified
        self.accepted += accepted
        if self.warned or self.verified < self.window:
            return
        length = 1 + self.accepted / self.verified
        if length < NEAR_ONE:
            self.warned = True
            logger.warning(
                "specdial: the accept length is %.2f over %d verifies, so speculation only costs "
                "time. For an EAGLE draft, `specdial draft check` tells whether it is misread, and "
                "`specdial draft vocab` whether it knows this traffic's tokens.",
                length,
                self.verified,
            )
        self.window, self.verified, self.accepted = LATER_WINDOW, 0, 0
