"""Reports the switch's status, and takes live changes, on SGLang's routes for its state."""

import functools
import logging
from collections import deque
from collections.abc import Callable
from typing import Any

from specdial.control import changes
from specdial.control.settings import FIELDS, Settings, SettingsError
from specdial.control.spelling import BENCHED, check_spelling
from specdial.control.status import Status
from specdial.control.switch import Switch
from specdial.runtime.base import Scheduler
from specdial.runtime.reports.metrics import Metrics
from specdial.wrapping import wrap

logger = logging.getLogger("specdial")

LOCAL_BROADCAST = "enable_dp_attention_local_control_broadcast"
REFUSED = "specdial: a live change was refused: %s"


def check_at_the_route(module: Any) -> None:
    """Newer releases let no text reach the scheduler under a key that they do not know."""

    def checked(stock: Any, manager: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        from fastapi import HTTPException

        try:
            check_spelling(request.server_args)
        except SettingsError as error:
            logger.warning(REFUSED, error)
            raise HTTPException(400, str(error)) from None
        return stock(manager, request, *args, **kwargs)

    wrap(module.TokenizerManager, "set_internal_state", checked)


class LiveControl:
    def __init__(
        self,
        switch: Switch,
        status: Callable[[], Status],
        answer: Callable[[str | None], Any],
        metrics: Metrics | None,
        hears_alone: bool,
    ) -> None:
        """`answer` makes the reply to a change from its refusal, if any.

        DP ranks that each hear of a change alone get it on different steps, so there it waits
        until all of them have it.
        """
        self.switch = switch
        self.answer = answer
        self.status = status
        self.metrics = metrics
        self.hears_alone = hears_alone
        self.waiting: deque[Callable[[], None]] = deque()
        self.latest: Settings | None = None  # of the changes that wait

    def install(self, scheduler: Scheduler) -> None:
        wrap(scheduler, "get_internal_state", self.report)
        wrap(scheduler, "set_internal_state", self.update)

    def report(self, stock: Any, request: Any) -> Any:
        reply = stock(request)
        status = self.status()
        ours = {**self.switch.settings.values(), BENCHED: self.switch.benched, "specdial": status}
        # A copy, since SGLang may hand out the dictionary of its ServerArgs itself.
        reply.internal_state = {**reply.internal_state, **ours}
        return reply

    def update(self, stock: Any, request: Any) -> Any:
        ours = {key: value for key, value in request.server_args.items() if key in FIELDS}
        try:
            check_spelling(request.server_args)  # further tokenizer workers have not
            if not ours:
                return stock(request)
            if others := request.server_args.keys() - {*ours, BENCHED}:
                # SGLang may report success for keys that it rejects, so half could be applied.
                raise SettingsError(f"Set {', '.join(sorted(others))} in a request of its own.")
            wanted = (self.latest or self.switch.settings).updated(ours)
            self.latest = changes.checked(self.switch, wanted)
        except SettingsError as error:
            if self.switch.logs:
                logger.warning(REFUSED, error)
            return self.answer(str(error))
        benched = bool(request.server_args.get(BENCHED))
        self.together(functools.partial(self._change_to, self.latest, benched))
        return self.answer(None)

    def together(self, change: Callable[[], None]) -> None:
        """Makes it on the same step on all ranks."""
        self.waiting.append(change)
        if not self.hears_alone:
            self.make_change()

    def make_change(self) -> None:
        """The oldest that waits."""
        self.waiting.popleft()()

    def _change_to(self, settings: Settings, benched: bool) -> None:
        self.switch.change_to(settings, benched)
        changes.warn_beyond_graphs(self.switch, settings)
        if self.latest is settings:
            self.latest = None
        if self.metrics:  # an idle server has no step that would publish it
            self.metrics.publish(going_idle=True)
