"""Gives `auto`'s planner its measurements, and the policy each new plan."""

from collections.abc import Callable

from specdial.control.arrears import Arrears
from specdial.control.auto import LONGEST_REST, Planner
from specdial.control.costs import Timing
from specdial.control.lookup_yields import LookupTally
from specdial.control.plan import PLAN_EVERY, AutoPolicy, Plan
from specdial.control.yields import Tally


class Learner:
    """Gathers one rank's measurements, and renews the plan at step numbers that all ranks share."""

    def __init__(self, planner: Planner) -> None:
        self.planner = planner
        self.timings: list[Timing] = []
        self.tally = planner.new_tally()
        self.steps = 0
        self.trials = 0
        self.on_learning: Callable[[Planner], None] | None = None
        # Tells a tally what lookup would have accepted, given the length of match that it trusts.
        self.replay: Callable[[LookupTally, int], None] | None = None
        self.restart()

    def restart(self) -> None:
        """Puts the ranks in step. Under a fixed setting, only some of them have been learning."""
        self.planned_at = self.steps  # the step of the last plan
        self.planned_for = 0  # the requests at that step
        self.rest = PLAN_EVERY
        self.timed = True  # whether this step should be. The middle of a long rest is not.

    def before_step(
        self,
        policy: AutoPolicy | None,
        arrears: Callable[[], Arrears] | None = None,
        requests: int = 0,
    ) -> None:
        """Without a policy it only learns from any timings, for the estimate of gain."""
        self.steps += 1
        steps = self.steps - self.planned_at
        if steps < PLAN_EVERY and steps < self.rest:
            return
        steady = self.planned_for / 2 <= requests <= self.planned_for * 2
        if steady and steps < self.rest:
            self.timed = steps >= self.rest - PLAN_EVERY
            return
        self.planned_at = self.steps
        self.planned_for = requests
        self.rest = PLAN_EVERY
        self.timed = True
        if not (policy or self.timings):
            return
        timings = self.timings
        tally = self.tally
        self.timings = []
        self.tally = self.planner.new_tally()
        if policy:
            if self.replay and not tally.lookup.tokens[1] and self.planner.can_look_up(requests):
                self.replay(tally.lookup, policy.plan.trust)
            self.pool(tally)
            self.planner.settle(ran=policy.trials > self.trials)
            self.trials = policy.trials
            self.planner.behind = arrears().behind if arrears else 0
        self.planner.learn(timings, tally, steps)
        if self.on_learning:
            self.on_learning(self.planner)
        if policy:
            policy.follow(self.share(self.planner.plan()))
        rest = policy.plan.rest if policy else LONGEST_REST
        self.rest = rest if steady else min(rest, PLAN_EVERY)

    def pool(self, tally: Tally) -> None:
        """Adds the other ranks' counts, where they serve other requests."""

    def share(self, plan: Plan) -> Plan:
        """Returns the leading rank's plan."""
        return plan
