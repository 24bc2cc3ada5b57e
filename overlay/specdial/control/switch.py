"""One scheduler's switch: asks the policy about each step, and keeps the status."""

import contextlib
import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, replace
from typing import cast

from specdial.control import ledger
from specdial.control.acceptance import AcceptanceWatch
from specdial.control.arrears import Arrears
from specdial.control.auto import Planner
from specdial.control.learner import Learner
from specdial.control.load import UNVERIFIABLE, Load
from specdial.control.lookup_yields import Guess, Stretch, drafts_own, stretch_of
from specdial.control.modes import FIRST_TRUST, Lookups, depth_of, describe, drafted_of
from specdial.control.plan import AutoPolicy
from specdial.control.policy import Decision, FixedPolicy, Policy, SchedulePolicy, ThresholdPolicy
from specdial.control.reach import ANY_BATCH, Reach
from specdial.control.settings import (
    AUTO,
    MAX_BATCH,
    Settings,
    flag,
    format_schedule,
)
from specdial.control.status import Counters, Counts, SwitchStatus

logger = logging.getLogger("specdial")
LOG_EVERY = 5.0  # seconds


class Switch:
    def __init__(
        self,
        settings: Settings,
        widths: Mapping[int, int],
        graphs: bool,
        *,
        counters: Counters | None = None,
        make_learner: Callable[[Planner], Learner] = Learner,
        logs: bool = False,
        watched: bool = False,
        reach: Reach | None = None,
        threshold_depth: int | None = None,
        drafts_a_block: bool = False,
        lookups: Lookups | None = None,
        full_depth: int | None = None,
    ) -> None:
        """`widths` has every depth that can run, with the tokens that it verifies for a request.

        One rank `logs`, and a rank with metrics is `watched`, so it measures its steps under any
        policy. With a `reach`, each depth has bounds of its own. A threshold speculates at
        `threshold_depth`, or else at the full depth. Only lookup reaches a depth beyond that one.
        """
        self.full_depth = full_depth or max(widths)
        self.verifies = dict(widths)
        self.lookups = lookups
        self.threshold_depth = threshold_depth or self.full_depth
        self.reach = reach or ANY_BATCH
        self.ceiling = settings.graph_ceiling if graphs else settings.max_batch or math.inf
        self.graph_ceilings = settings.graph_ceilings(self.full_depth) if graphs else {}
        for depth in self.graph_ceilings.keys() & self.reach.graphs.keys():
            self.graph_ceilings[depth] = self.reach.graphs[depth]
        if reach and reach.limits:
            self.ceiling = max(reach.limits.values())
            self.graph_ceilings = dict(reach.graphs)
        chosen = settings.depths(self.full_depth) | Settings(auto=True).depths(self.full_depth)
        self._chosen = chosen | {depth for depth in widths if depth > self.full_depth}
        # Chosen once, so that dropping a depth brings in no mode that the self-check has not seen.
        chosen = widths.keys() & self._chosen
        self._lookup_modes = lookups.modes(chosen, self.full_depth) if lookups else []
        self.drafts_a_block = drafts_a_block
        self.dropped: dict[int, str] = {}  # modes that cannot be used, and what befell each
        self.learner = make_learner(self._new_planner())
        self.counters = counters or Counters()
        self.acceptance = AcceptanceWatch()
        self.ledger = ledger.Ledger(self._rivals_time)
        self.changes = 0  # live ones
        self.benched = False  # The setting in force is one that `specdial bench` made.
        self.logs = logs
        self.watched = watched
        self._unlogged, self._next_log = 0, 0.0
        # Kept over live changes: ranks have measured differently, but they share its last plan.
        self._last_auto = self._first_auto()
        self._told_of_ceiling = False
        self._steady: Policy | None = None  # one that would only repeat the last decision
        self._use(settings)
        starts_on = self.policy.prefill(0, 1)
        self.decision = Decision(self.full_depth if starts_on else 0, "no decode step yet")
        self.requests, self.catching_up = 0, False
        self.stretch = Stretch.MIXED  # of text, as that decision took it to be
        self.cause = ""  # The ledger's name for the reason. Empty until a setting's first step.

    @property
    def widths(self) -> dict[int, int]:
        """Of the depths that a setting may ask for."""
        return {depth: width for depth, width in self.verifies.items() if depth <= self.full_depth}

    @property
    def modes(self) -> list[int]:
        """All that can run."""
        more = (
            mode
            for mode in self._lookup_modes
            if self.dropped.keys().isdisjoint((mode, depth_of(mode), drafted_of(mode)))
        )
        return [*sorted(self.widths), *more]

    @property
    def trust(self) -> int:
        """The shortest match that replaces the draft's guesses. It is the same on all ranks."""
        return self.auto.plan.trust if self.auto else FIRST_TRUST

    def _new_planner(self) -> Planner:
        modes = (mode for mode in self.modes if depth_of(mode) in self._chosen)
        widths = {mode: self.verifies[depth_of(mode)] for mode in modes}
        return Planner(widths, self.ceiling, self.reach, self.drafts_a_block, self.lookups)

    def _first_auto(self) -> AutoPolicy:
        return AutoPolicy(self.learner.planner.plan(explore=False), self.ceiling, self.reach)

    def plan_again(self) -> None:
        """On all ranks at once, after the leading rank's planner was given a saved state."""
        self._last_auto.follow(self.learner.share(self.learner.planner.plan(explore=False)))

    def _use(self, settings: Settings) -> None:
        self.settings = settings
        self.auto: AutoPolicy | None = None
        self.measuring = settings.auto or self.watched
        self.learner.restart()
        self.end_stretch()
        self.policy: Policy
        if settings.auto:
            self.policy = self.auto = self._last_auto
        elif settings.threshold is None:
            self.policy = SchedulePolicy(settings.schedule)
        else:
            self.policy = ThresholdPolicy(self.threshold_depth, settings.threshold, settings.resume)

    def force(self, policy: Policy) -> None:
        """For a check. It stands in for the setting's own policy until the next change."""
        self.policy, self.auto, self.measuring = policy, None, self.watched

    @contextlib.contextmanager
    def rehearsing(self) -> Iterator[FixedPolicy]:
        """Steps in this block follow the policy that it yields, and leave no trace."""
        state, counts = dict(vars(self)), asdict(self.counters)
        self.logs = self.watched = False
        self.force(policy := FixedPolicy(self.full_depth))
        try:
            yield policy
        finally:
            vars(self).update(state)
            vars(self.counters).update(counts)

    def drop(self, depth: int, why: str = "failed the self-check") -> None:
        """Before the first request. A schedule gets the next shallower depth in its place."""
        self.dropped[depth] = why
        self.verifies.pop(depth, None)
        self.learner.planner = self._new_planner()
        self._last_auto = self._first_auto()
        if depth == self.threshold_depth:
            self.threshold_depth = self.full_depth
        shallower = max(kept for kept in self.widths if kept < depth)
        schedule = tuple(
            (size, shallower if wanted == depth else wanted)
            for size, wanted in self.settings.schedule
        )
        self._use(replace(self.settings, schedule=schedule))

    def decode(self, load: Load, arrears: Callable[[], Arrears] | None = None) -> int:
        """The mode of this decode step. `arrears` are a draft model's, if it has any."""
        if self.measuring:
            self.learner.before_step(self.auto, arrears, load.running)
        self.requests = load.running
        decision = self.policy.decode(load.running)
        # Most steps repeat the last one, and a policy then gives the very same decision.
        if decision is not self.decision or load.unverifiable or load.declining or arrears:
            self._take(decision, load, arrears)
        mode = self.decision.mode
        if mode:
            self.counters.speculative_steps += 1
        else:
            self.counters.plain_steps += 1
        if self._unlogged and self.logs and time.monotonic() >= self._next_log:
            self._log()
        if self.auto and self.auto.plan.held and self.logs and not self._told_of_ceiling:
            self._tell_of_ceiling()
        if not self.measuring:
            by_load = isinstance(self.policy, ThresholdPolicy | SchedulePolicy)
            self._steady = self.policy if by_load and not (self._unlogged and self.logs) else None
        return mode

    def repeats(self) -> bool:
        """For the last step's requests: counts that step again, unless `decode` has to run."""
        if self._steady is not self.policy:
            return False
        if self.decision.mode:
            self.counters.speculative_steps += 1
        else:
            self.counters.plain_steps += 1
        self.ledger.launched()
        return True

    def _take(self, decision: Decision, load: Load, arrears: Callable[[], Arrears] | None) -> None:
        """Makes the policy's decision the switch's, unless the batch cannot follow it."""
        self.catching_up = False
        self.cause = self._policys_cause()
        if decision.depth and load.unverifiable:
            name = UNVERIFIABLE[load.unverifiable - 1]
            decision = Decision(0, f"a request uses {name}, which verify cannot honour exactly")
            self.cause = ledger.UNVERIFIED
        elif decision.depth and load.all_decline:
            decision = Decision(0, "no request in the batch accepts drafts")
            self.cause = ledger.DECLINED
        elif (
            drafted_of(decision.mode)
            and arrears
            and (waiting := self._when_behind(arrears(), load.running))
        ):
            decision = waiting
            self.cause = ledger.BY_BENCH if self.benched else ledger.CATCHING_UP
        self.counters.switches += (decision.depth > 0) != (self.decision.depth > 0)
        self._unlogged += decision.mode != self.decision.mode
        self.decision, self.stretch = decision, self._last_auto.stretch

    def _policys_cause(self) -> str:
        if self.benched:
            return ledger.BY_BENCH
        if not self.auto:
            return ledger.BY_SCHEDULE if self.settings.schedule else ledger.BY_THRESHOLD
        if self.auto.trying:
            return ledger.TRIAL
        return ledger.CEILING if self.requests > self.ceiling else ledger.BY_AUTO

    def held_back(self) -> str | None:
        """What keeps `auto` from a faster depth at the latest batch size, if anything does."""
        if not (self.auto and self.requests and self.auto.held_back(self.requests)):
            return None
        depth = self.learner.planner.wanted(self.requests)
        bound = self.reach.describe(depth)
        if self.requests > self.ceiling or not self.reach.limits:
            bound = f"speculation ends at {self.ceiling:.0f} requests"
        return f"auto expects more from depth {depth} at a batch of {self.requests}, but {bound}"

    def _tell_of_ceiling(self) -> None:
        if reason := self.held_back():
            self._told_of_ceiling = True
            logger.warning(
                "specdial: %s. Raise %s to allow it, at a cost in memory.",
                reason,
                flag(MAX_BATCH),
            )

    def _when_behind(self, owed: Arrears, requests: int) -> Decision | None:
        """Requests go on decoding plainly while the draft catches up, a chunk at each step."""
        if self.auto and not self.auto.affords(owed, requests):
            return Decision(0, f"auto expects no gain after catching up {owed.behind} tokens")
        if self.decision.mode and not drafted_of(self.decision.mode):
            # A draft model reads its text on the host, which does not have the last verify's yet.
            reason = "the draft is about to catch up"
        elif owed.behind > owed.chunk:
            self.catching_up = True
            reason = f"the draft is catching up, at most {owed.behind} tokens behind"
        else:
            return None
        if self.auto:
            self.auto.put_off_trial()
        return Decision(0, reason)

    def _log(self) -> None:
        mode, reason = self.decision
        earlier = f" ({self._unlogged} changes since the last line)" if self._unlogged > 1 else ""
        state = f"at depth {describe(mode)}" if mode else "off"
        logger.info("specdial: speculation is %s: %s%s.", state, reason, earlier)
        self._unlogged, self._next_log = 0, time.monotonic() + LOG_EVERY

    def prefill(self, load: Load) -> bool:
        """Whether this prefill runs the draft."""
        self.end_stretch()
        speculates = self.policy.prefill(load.running, load.total - load.running)
        return speculates and not load.unverifiable and not load.all_decline

    def end_stretch(self) -> None:
        """Nothing is known of the text of requests that have just joined."""
        self._last_auto.see(Stretch.MIXED)

    def verified(
        self,
        mode: int,
        accepted: list[int],
        guesses: list[Guess] | None = None,
        trust: int = FIRST_TRUST,
    ) -> None:
        """`accepted` has a count for each request, and `guesses` what lookup noted, if it ran."""
        counters, total = self.counters, sum(accepted)
        counters.verified_requests += len(accepted)
        counters.accepted_tokens += total
        drafted, own, own_total = mode, accepted, total  # of the draft's guesses
        if self.lookups:
            depth, drafted = depth_of(mode), drafted_of(mode) * self.lookups.has_draft
            own = drafts_own(depth, drafted, trust, guesses, accepted)
            own_total = sum(own)
            counters.lookup_accepted_tokens += total - own_total
            if self.measuring and guesses is not None:
                self.learner.tally.lookup.add(depth, drafted, trust, guesses, accepted)
            if self.auto and guesses and self.lookups.by_stretch:
                self.auto.see(stretch_of(depth, trust, guesses, accepted))
        if self.logs and own:
            self.acceptance.add(len(own), own_total)
        if self.measuring:
            self.learner.tally.add(drafted, own)

    def change_to(self, settings: Settings, benched: bool = False) -> None:
        self.ledger.settle()  # while its steps can still be valued
        self.changes += 1
        self.benched = benched
        # The depth stays, since the next step may be a switch from it.
        self.decision = Decision(self.decision.mode, "no decode step since the setting changed")
        self.requests, self.cause = 0, ""
        if self.logs:
            old, new = self.settings.describe(), settings.describe()
            logger.info("specdial: the setting changed from %s to %s.", old, new)
        before = self.policy
        self._use(settings)
        if isinstance(before, ThresholdPolicy) and isinstance(self.policy, ThresholdPolicy):
            self.policy.off = before.off  # so it still waits for the resume threshold

    @property
    def last_depth(self) -> int:
        """Of the last decode step, or 0 if the setting in force has had none."""
        return self.decision.depth if self.cause else 0

    def estimated_gain(self) -> float | None:
        """Of the last step's depth over plain decoding, at its batch size."""
        mode, planner = self.decision.mode, self.learner.planner
        if not (self.cause and self.measuring) or (mode and not planner.has_timed(0, mode)):
            return None
        return round(planner.gain(mode, self.requests, self.stretch), 3) if mode else 1.0

    def _rivals_time(
        self, mode: int, requests: int, rival: str, tokens: float | None
    ) -> float | None:
        """A mode that was never timed has only a first guess for its cost, so it gives none."""
        other = 0 if rival == ledger.PLAIN else self.threshold_depth
        planner = self.learner.planner
        if not self.measuring:
            return None
        # A mode that is chosen by stretch meets other text than the rival would, on average.
        if mode == other and not (tokens and self.auto and planner.by_stretch):
            return 1.0
        if not planner.has_timed(mode, other):
            return None
        own = planner.gain_with(tokens, mode, requests) if tokens else planner.gain(mode, requests)
        return own / planner.gain(other, requests)

    def status(self) -> SwitchStatus:
        settings = self.settings
        return {
            "threshold": AUTO if settings.auto else settings.threshold,
            "resume_threshold": settings.threshold if settings.resume is None else settings.resume,
            "schedule": format_schedule(self.auto.schedule() if self.auto else settings.schedule)
            or None,
            "lookup": self.lookups is not None,
            "speculating": self.last_depth > 0,
            "depth": self.last_depth,
            "reason": self.decision.reason,
            "requests": self.requests,
            "held_back": self.held_back(),
            "estimated_gain": self.estimated_gain(),
            **self.ledger.status(),
            **cast(Counts, asdict(self.counters)),
        }
