"""Warns once if the draft is hardly ever right, which is all that shows of a misread one."""

import logging

logger = logging.getLogger("specdial")

NEAR_ONE = 1.1
# In verified requests. The first is short, to be prompt; later ones outlast any one hard request.
FIRST_WINDOW, LATER_WINDOW = 256, 4096


class AcceptanceWatch:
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
