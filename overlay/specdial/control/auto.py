"""`auto`: the depth that gives most tokens a second, from steps that the server runs anyway.

One rank's `Planner` turns measurements into a `Plan` every few steps, and every rank follows that.
"""

import math
from collections.abc import Mapping, Sequence
from statistics import geometric_mean

import numpy as np

from specdial.control.arrears import CATCH_UP, CatchUpCost
from specdial.control.costs import ENOUGH_STEPS, CostModel, Timing
from specdial.control.launching import LaunchTime
from specdial.control.lookup_yields import LookupYields, Stretch
from specdial.control.modes import FIRST_TRUST, Lookups, depth_of, drafted_of
from specdial.control.plan import NO_TRIAL, PLAN_EVERY, SIZES, Plan, range_of
from specdial.control.reach import ANY_BATCH, Reach
from specdial.control.yields import Tally, YieldModel

# Planning takes the host's time. While nothing changes, it is done once a second, or after this
# many decode steps.
LONGEST_REST = 64
REST_SECONDS = 1.0
# Beside a step this long a plan costs little, and a burst may last for few steps. Plans may then
# come twice as often.
LONG_STEP = 0.03  # seconds

# A trial is one step at a depth that is not the best known. Trials are paid for with credit, which
# the server earns as it decodes.
EXPLORING = 0.015  # of decode time; the rest of 2% covers errors in a trial's estimated cost
SAVING_STEPS = 3000  # unspent credit lasts about this long, so a calm spell cannot fund a spree
PATIENCE = 120  # steps without a trial, after which one may use the credit that is held back
URGENT = 0.002  # a trial that promises this share of throughput may use that credit at once
WORTHLESS = 1e-5  # a trial that promises less is never made
# A trial may be paid for later. It can borrow a step for each LOAN of gain that it promises, and
# the debt stays within LOANS average steps.
LOAN = 0.015
LOANS = 8
REPAID = 0.2  # the share of new credit that pays off debt, so that trials go on meanwhile

CAUTION = 4  # widens the doubt about a cost, since a wrong belief keeps its own test away
CAUTION_OFF = 2  # more would buy a few deep trials, where many shallow ones find acceptance sooner
LEAST_COST = 1.05  # of a speculative step over a plain one, whatever noisy timings say
FIRST_CONTEXT = 256.0  # tokens for each request, until a step has been timed
BARRED = 1e9  # taken off the log rate of a depth that may not run, so that it never wins
HELD_BACK = 1.03  # a ceiling is reported once it is thought to cost this much
_BITS = 1 << np.arange(len(SIZES), dtype=np.int64)


def _improvement(gap: float, sigma: float) -> float:
    """The expected gain from finding out, for a choice that seems `gap` worse."""
    z = gap / sigma
    return sigma * math.exp(-z * z / 2) / math.sqrt(2 * math.pi) - gap * math.erfc(z / 2**0.5) / 2


class Planner:
    def __init__(
        self,
        widths: Mapping[int, int],
        ceiling: float = math.inf,
        reach: Reach = ANY_BATCH,
        drafts_a_block: bool = False,
        lookups: Lookups | None = None,
    ) -> None:
        """`widths` are the tokens verified for each request, by mode.

        Above `ceiling` requests only depth 0 is chosen, and `reach` has each depth's own bounds.
        With `drafts_a_block`, drafting is taken to cost the same at every depth but 0.
        """
        self.modes = sorted(widths)
        self.has_draft = lookups is None or lookups.has_draft
        self.depths = [depth_of(mode) for mode in self.modes]
        self.drafted = [drafted_of(mode) * self.has_draft for mode in self.modes]
        self.ceiling = ceiling
        self.reach = reach
        self.costs = CostModel(widths, drafts_a_block, self.has_draft)
        self.yields = YieldModel(max(*self.drafted, 1))
        self.lookup = LookupYields() if lookups else None
        self.by_stretch = lookups is not None and lookups.by_stretch
        self.requests = 1
        self.context = FIRST_CONTEXT
        self.drafting = 1.0  # the share of requests that take drafts; the others yield one token
        self.timed = [0] * len(SIZES)  # steps, in each range of batch sizes
        self.busiest = 0  # the largest batch among them
        self.credit = 0.0  # seconds that may go into trials
        self.savings = 0.0  # the most that credit can be
        self.debt = 0.0  # seconds of trials that are not paid for yet
        self.saved_steps = 0.0  # the number of steps in which the savings were earned
        self.price = 0.0  # seconds that were paid for the last plan's trial
        self.untried = 0  # steps since the last trial
        self.chosen = -1  # the last plan's depth for the load of its time
        self.lacking = math.inf  # the credit that a trial worth making still needs
        self.catch_up = CatchUpCost()
        self.behind = 0  # tokens that a draft model has missed
        lower_ends = [1, *(size + 1 for size in SIZES[:-1])]
        ranges = [range(low, high + 1) for low, high in zip(lower_ends, SIZES, strict=True)]
        middles = np.sqrt(np.multiply(lower_ends, SIZES))
        # A step costs what its graph's size costs, so costs are learnt and read at that size.
        self._padding = np.array(
            [
                [
                    geometric_mean(reach.padded(depth, size) / size for size in sizes)
                    for sizes in ranges
                ]
                for depth in self.depths
            ]
        )
        self._interpolation = np.array(
            [CostModel.interpolation(middles * each) for each in self._padding]
        )
        above_ceiling = np.outer(np.array(self.depths) > 0, np.array(lower_ends) > ceiling)
        self._barred = np.where(above_ceiling | self._beyond(reach.limits), BARRED, 0.0)
        self.launch = LaunchTime(reach.launch_seconds)
        self._graphless = self._beyond(reach.graphs)
        self._looks_up = np.array(lower_ends) <= (lookups.requests if lookups else math.inf)
        self._estimate()

    def _beyond(self, bounds: Mapping[int, float]) -> np.ndarray:
        """[depth, range]: whether some batch in the range is above the depth's bound."""
        return np.less.outer([bounds.get(depth, math.inf) for depth in self.depths], SIZES)

    def new_tally(self) -> Tally:
        return Tally(len(self.yields.shape))

    def learn(self, timings: Sequence[Timing], tally: Tally, steps: int) -> None:
        self.untried += steps
        if passes := [timing for timing in timings if timing.mode == CATCH_UP]:
            timings = [timing for timing in timings if timing.mode != CATCH_UP]
            self.catch_up.learn(passes)
            self.credit = max(self.credit - sum(timing.seconds for timing in passes), 0)
        self.costs.learn([self._as_run(timing) for timing in timings], steps)
        for timing in timings:
            self.timed[range_of(timing.requests)] += 1
            self.busiest = max(self.busiest, timing.requests)
            if timing.requests > self.reach.graphs.get(depth_of(timing.mode), math.inf):
                self.launch.learn(range_of(timing.requests), timing.seconds)
        self.yields.learn(tally, steps)
        if self.lookup:
            self.lookup.learn(tally.lookup, steps)
        if tally.requests:
            self.drafting = 1 - tally.declining / tally.requests
        if timings:
            self.requests = timings[-1].requests
            self.context = timings[-1].context
        self._estimate()
        if timings:
            # A median, so that a pause earns nothing.
            typical = sorted(timing.seconds for timing in timings)[(len(timings) - 1) // 2]
            earned = EXPLORING * typical * steps
            self.savings = self.savings * (1 - steps / SAVING_STEPS) + earned
            self.saved_steps = self.saved_steps * (1 - steps / SAVING_STEPS) + steps
            repaid = min(self.debt, REPAID * earned)
            self.credit = min(self.credit + earned - repaid, self.savings)
            self.debt -= repaid

    def _as_run(self, timing: Timing) -> Timing:
        """The rows that pad a batch have no context."""
        mode, requests, context, seconds = timing
        padded = self.reach.padded(depth_of(mode), requests)
        if padded == requests:
            return timing
        return Timing(mode, padded, context * requests / padded, seconds)

    def _tokens(self, hope: float = 0, stretch: Stretch = Stretch.MIXED) -> np.ndarray:
        """For each mode. `hope` raises the draft's acceptance by that many standard errors."""
        tokens = self.yields.tokens(self.drafted, hope)
        if self.lookup:
            share = self.lookup.share_in(stretch)
            tokens = [
                self.lookup.tokens(depth, of_draft if drafted else None, share)
                for depth, drafted, of_draft in zip(self.depths, self.drafted, tokens, strict=True)
            ]
        return self._with_declining(tokens)

    def _with_declining(self, tokens: Sequence[float]) -> np.ndarray:
        return 1 + self.drafting * (np.array(tokens) - 1)

    def _estimate(self) -> None:
        costs = self.costs.log_seconds(self._interpolation, self.context / self._padding)
        np.maximum(costs[1:], costs[0] + math.log(LEAST_COST), out=costs[1:])
        self._log_tokens = np.log(self._tokens())
        of_draft = np.log(self._with_declining(self.yields.tokens(self.drafted)))
        log_tokens = np.where(self._looks_up, self._log_tokens[:, None], of_draft[:, None])
        self._unbounded_rates = log_tokens - costs
        self._log_seconds = np.where(
            self._graphless, np.maximum(costs, self.launch.log_seconds), costs
        )
        self._log_rates = log_tokens - self._log_seconds

    def wanted(self, requests: int) -> int:
        """The depth that would be fastest if every depth had a graph at this size."""
        return self.depths[int(self._unbounded_rates[:, range_of(requests)].argmax())]

    def _rates_in(self, stretch: Stretch, column: int) -> np.ndarray:
        """Each mode's, as logarithms."""
        if stretch is Stretch.MIXED or not self._looks_up[column]:
            return self._log_rates[:, column]
        rates: np.ndarray = np.log(self._tokens(stretch=stretch)) - self._log_seconds[:, column]
        return rates

    def gain(self, mode: int, requests: int, stretch: Stretch = Stretch.MIXED) -> float:
        """Estimated tokens a second in this mode, over plain decoding's."""
        rates = self._rates_in(stretch, range_of(requests))
        return math.exp(rates[self.costs.row[mode]] - rates[0])

    def gain_with(self, tokens: float, mode: int, requests: int) -> float:
        """The same, for a step that is known to have given each request so many tokens."""
        seconds = self._log_seconds[:, range_of(requests)]
        return tokens * math.exp(seconds[0] - seconds[self.costs.row[mode]])

    def can_look_up(self, requests: int) -> bool:
        return bool(self.lookup and requests <= self.ceiling and self._looks_up[range_of(requests)])

    def has_timed(self, *modes: int) -> bool:
        return self.costs.timed.issuperset(modes)

    def plan(self, explore: bool = True) -> Plan:
        allowed = self._log_rates - self._barred
        best = allowed.argmax(0)
        rates = allowed.max(0)
        gains = np.exp(rates - allowed[0]) * 100 + 0.5
        timed = np.array([self.has_timed(0, mode) for mode in self.modes])
        plan = Plan(
            [self.modes[row] for row in best.tolist()],
            gains.astype(int).tolist(),
            held=int(_BITS @ (self._unbounded_rates.max(0) - rates > math.log(HELD_BACK))),
            measured=int(_BITS @ (np.array(self.timed) >= ENOUGH_STEPS)),
            busiest=self.busiest,
            compared=int(_BITS @ timed[best]),
            trust=self.lookup.trust if self.lookup else FIRST_TRUST,
        )
        column = range_of(self.requests)
        if self.behind:
            step = math.exp(self._log_seconds[0, column])
            plan = plan._replace(catch_up=round(1e6 * self.catch_up.of_a_token(step) / step))
        if not explore:
            return plan
        row = int(best[column])
        if self.lookup and self.drafted[row]:
            self.lookup.choose_trust(self.depths[row], self.drafted[row], self.yields.level)
        elif self.lookup:  # Short matches must not hide a draft that has become good again.
            self.lookup.trust = max(self.lookup.trust, FIRST_TRUST)
        if row and self.by_stretch:
            plan = plan._replace(
                copying_mode=self._best_in(Stretch.COPYING, column),
                new_mode=self._best_in(Stretch.NEW, column),
            )
        self.lacking = math.inf
        trial = self._trial(row) if self.requests <= self.ceiling else NO_TRIAL
        before = self.chosen
        self.chosen = plan.modes[column]
        step = math.exp(self._log_seconds[row, column])
        rest = PLAN_EVERY // 2 if step >= LONG_STEP else PLAN_EVERY
        moving = self.yields.moving or (self.lookup and self.lookup.moving)
        if trial == NO_TRIAL and self.chosen == before and not moving:
            pause = min(REST_SECONDS, self.lacking / EXPLORING)
            steps = pause / step + 1
            if self.untried < PATIENCE:
                steps = min(steps, PATIENCE - self.untried)
            rest = int(min(max(steps, rest), LONGEST_REST))
        return plan._replace(trial_mode=trial, requests=self.requests, rest=rest)

    def _best_in(self, stretch: Stretch, column: int) -> int:
        """It is never off, since only a verify can tell that the stretch has ended."""
        allowed = self._rates_in(stretch, column) - self._barred[:, column]
        return self.modes[1 + int(allowed[1:].argmax())]

    @property
    def most_debt(self) -> float:
        return LOANS * self.savings / EXPLORING / max(self.saved_steps, 1)

    def _trial(self, best: int) -> int:
        """The depth that is most worth trying, once there is credit for it; else NO_TRIAL."""
        column = range_of(self.requests)
        seconds = np.exp(self._log_seconds[:, column]).tolist()
        most = self.most_debt
        if (lacking := min(seconds) - self.credit - max(most - self.debt, 0)) > 0:
            self.lacking = lacking
            return NO_TRIAL
        rates, barred = self._log_rates[:, column].tolist(), self._barred[:, column].tolist()
        doubts = self.costs.doubts(self.modes[best], self.requests, self.context)
        if self.launch.is_open(column):  # All that the launch adds to a cost is in doubt.
            added = self._unbounded_rates[:, column] - self._log_rates[:, column]
            doubts = (doubts + added**2 / CAUTION).tolist()
        # Only a pass of the draft measures the draft. Lookup is measured in any mode.
        if not self.drafted[best]:
            hopeful = np.log(self._tokens(hope=1)) - self._log_tokens
            doubts = (doubts + hopeful**2).tolist()
        worth = [0.0] * len(self.depths)
        for row, doubt in enumerate(doubts):
            if row != best and not barred[row]:
                doubt *= (
                    CAUTION if self.drafted[best] or (best and not self.has_draft) else CAUTION_OFF
                )
                # A single step settles little of a small doubt.
                settled = doubt / (doubt + self.costs.noise)
                worth[row] = (
                    _improvement(rates[best] - rates[row], doubt**0.5) * settled**0.5 / seconds[row]
                )
        row = max(range(len(worth)), key=worth.__getitem__)
        # Fine-tuning leaves some credit, for when load moves to where little is known.
        value = worth[row] * seconds[best]
        reserve = 0 if value > URGENT or self.untried >= PATIENCE else self.savings / 2
        # So a new server learns fast, and a trial that goes well is followed up at once.
        loan = max(min(value / LOAN * seconds[row], most) - self.debt, 0)
        if self.drafted[row]:  # a draft model must catch up first
            reserve += self.behind * self.catch_up.of_a_token(seconds[0])
        if value < WORTHLESS:
            return NO_TRIAL
        if (lacking := seconds[row] + reserve - self.credit - loan) > 0:
            self.lacking = lacking
            return NO_TRIAL
        self.price = seconds[row]
        self.debt += max(seconds[row] - self.credit, 0)
        self.credit = max(self.credit - seconds[row], 0)
        self.untried = 0
        return self.modes[row]

    def settle(self, ran: bool) -> None:
        """A trial that never ran, because the load had moved on, is paid back."""
        if not ran:
            repaid = min(self.debt, self.price)
            self.debt -= repaid
            self.credit = self.credit + self.price - repaid
        self.price = 0.0
