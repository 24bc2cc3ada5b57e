"""Cost models of servers, some of them fitted to published tables. Times are in milliseconds."""

import math
from dataclasses import dataclass, replace

import numpy as np

from specdial.control.modes import depth_of, drafted_of
from specdial.control.policy import verified_tokens

# Of a block's cost for each token, the draft's part. Assumed: 5 layers beside the target's 32.
BLOCK_SHARE = 5 / 37


@dataclass(frozen=True)
class Profile:
    name: str
    base: float  # a plain step with no requests
    per_request: float
    drafting: float  # fixed, at the full depth
    per_draft_token: float
    acceptance: float  # the chance that the next draft position is accepted
    per_kv_token: float = 0
    depth: int = 3
    tokens: int = 4  # verified for each request at the full depth
    topk: int = 1
    contexts: tuple[float, float] = (512, 512)  # a run sweeps from one to the other and back
    roofline: bool = False  # the larger of base and compute dominates, in place of their sum
    largest_batch: int = 512
    experts: float = 0  # to read all of a mixture's experts once
    active_share: float = 0  # of them, that one token uses
    measured_batch: int = 0  # the largest that its source has, or 0 if all is assumed
    measured_depths: bool = False  # whether `auto` must keep to `depth`, as the measured server did
    drafts_a_block: bool = False  # so that only verifying gets cheaper at a lower depth
    repeats: float = 0  # the share of the answers' tokens that repeat earlier text

    @property
    def drafts_a_chain(self) -> bool:
        return self.topk == 1 and self.tokens == self.depth + 1

    def width(self, depth: int) -> int:
        return verified_tokens(depth, self.depth, self.tokens, self.topk)

    def seconds(self, mode: int, requests: int, context: float, padded: int = 0) -> float:
        """A graph computes on `padded` rows, but reads only what the real ones need."""
        depth, drafted = depth_of(mode), drafted_of(mode)
        drafts = self.width(depth) - 1
        # A quarter of drafting is the extend and the verify's bookkeeping, whatever the depth.
        drafting = self.drafting * (0.25 + 0.75 * drafted / self.depth) if depth else 0
        paid: float = drafts
        if self.drafts_a_block:
            drafting = self.drafting if drafted else drafting
            paid += BLOCK_SHARE * ((self.tokens - 1) * (drafted > 0) - drafts)
        compute = max(requests, padded) * (self.per_request + self.per_draft_token * paid)
        weights = self._weights(requests * (1 + drafts))
        target = math.hypot(weights, compute) if self.roofline else weights + compute
        return (target + drafting + self.per_kv_token * requests * context) / 1000

    def _weights(self, tokens: int) -> float:
        """The more tokens a step has, the more of the experts it reads."""
        return self.base + self.experts * (1 - (1 - self.active_share) ** tokens)

    def prefill_seconds(self, tokens: int) -> float:
        """Assumed: no source gives it. A prompt's token costs what the cheaper kind of row does."""
        rows = [cost for cost in (self.per_request, self.per_draft_token) if cost]
        return (self._weights(tokens) + tokens * min(rows, default=0)) / 1000

    def gain(self, requests: int) -> float:
        """Of the full depth over plain."""
        on, off = (self.seconds(depth, requests, self.contexts[0]) for depth in (self.depth, 0))
        return accept_length(self.acceptance, self.depth) * off / on


def accept_length(acceptance: float, depth: int) -> float:
    return sum(acceptance**position for position in range(depth + 1))


def acceptance_for(length: float, depth: int) -> float:
    chances = np.linspace(0, 1, 1001)
    return float(np.interp(length, [accept_length(each, depth) for each in chances], chances))


def _line(sizes: list[int], times: list[float], scales: list[float]) -> tuple[float, float]:
    """Least squares with errors relative to `scales`. Neither coefficient may be negative."""
    slope, intercept = np.polyfit(sizes, times, 1, w=1 / np.array(scales))
    return max(float(intercept), 0), max(float(slope), 0)


@dataclass(frozen=True)
class Table:
    """Speed-ups over plain by batch size. The fit sees only every second column."""

    shape: Profile  # what the table does not give
    accept_length: float
    gains: dict[int, float]
    plain: dict[int, float] | None = None  # tokens a second

    def fit(self, every: int = 2) -> Profile:
        sizes, profile = list(self.gains)[::every], self.shape
        if self.plain:
            times = [1000 * size / self.plain[size] for size in sizes]
            base, per_request = _line(sizes, times, times)
            profile = replace(profile, base=base, per_request=per_request)
        off = [1000 * profile.seconds(0, size, profile.contexts[0]) for size in sizes]
        on = [
            time * self.accept_length / self.gains[size]
            for size, time in zip(sizes, off, strict=True)
        ]
        drafting, slope = _line(sizes, [a - b for a, b in zip(on, off, strict=True)], on)
        return replace(
            profile,
            measured_batch=max(self.gains),
            drafting=drafting,
            per_draft_token=slope / (profile.tokens - 1),
            acceptance=acceptance_for(self.accept_length, profile.depth),
        )

    def held_out_errors(self) -> dict[int, float]:
        """Of the predicted speed-up, relative, on the columns that the fit did not see."""
        profile = self.fit()
        return {size: profile.gain(size) / self.gains[size] - 1 for size in list(self.gains)[1::2]}


# SpecDecode-Bench (arXiv 2601.11580): its own fit of Llama-3.1-8B with EAGLE on an H100.
# It gives no acceptance, so that is assumed.
H100 = Profile("h100-specdecode-bench", 5.886, 0.021, 3.335, 0.02184, 0.7, 39.3e-6)


def _b200(name: str, tokens: int, length: float, plain: list[int], gains: list[float]) -> Table:
    """The DFlash paper (arXiv 2602.06036), table 5: Llama-3.1-8B, EAGLE-3, 7 steps, top-k 10."""
    sizes, shape = (
        (1, 4, 8, 16, 32),
        Profile(f"b200-{name}-{tokens}", 0, 0, 0, 0, 0, 0, 7, tokens, 10),
    )
    return Table(
        shape, length, dict(zip(sizes, gains, strict=True)), dict(zip(sizes, plain, strict=True))
    )


def _b200_block(name: str, length: float, plain: list[int], gains: list[float]) -> Table:
    """The same table's DFlash, with a block of 10. It has no lower depths, so they are modelled."""
    table = _b200(name, 10, length, plain, gains)
    shape = replace(table.shape, name=f"b200-{name}-dflash", depth=9, topk=1, drafts_a_block=True)
    return replace(table, shape=shape)


def _h100(name: str, length: float, gains: list[float]) -> Table:
    """The EAGLE-3 paper (arXiv 2503.01840), a chain of 3. Its table has only the speed-ups, so
    plain costs are SpecDecode-Bench's and the accept length is assumed."""
    sizes = (2, 4, 8, 16, 24, 32, 48, 56, 64)
    return Table(replace(H100, name=f"h100-{name}"), length, dict(zip(sizes, gains, strict=True)))


_GSM8K, _ALPACA = [249, 923, 1739, 3245, 5349], [245, 906, 1745, 3237, 5434]
TABLES = [
    _b200("gsm8k", 10, 3.49, _GSM8K, [1.6, 1.5, 1.4, 1.2, 1.0]),
    _b200("gsm8k", 60, 4.55, _GSM8K, [1.9, 1.6, 1.3, 0.9, 0.6]),
    _b200("alpaca", 10, 3.11, _ALPACA, [1.5, 1.4, 1.4, 1.1, 0.9]),
    _b200("alpaca", 60, 4.07, _ALPACA, [1.8, 1.5, 1.2, 0.8, 0.5]),
    _b200_block("gsm8k", 4.32, _GSM8K, [2.4, 2.2, 2.1, 1.8, 1.6]),
    _b200_block("alpaca", 3.73, _ALPACA, [2.2, 2.0, 1.8, 1.5, 1.4]),
    _h100("eagle", 2.3, [1.40, 1.38, 1.23, 1.02, 0.93, 0.94, 0.88, 0.99, 0.99]),
    _h100("eagle3", 3.0, [1.81, 1.82, 1.62, 1.48, 1.39, 1.32, 1.38, 1.34, 1.38]),
]

# Plain saturates at 773 tok/s and a chain of 3 at 354. The other numbers are assumed.
SATURATING = Profile(
    "saturating-773-354",
    20,
    1000 / 773,
    4,
    (2200 / 354 - 1000 / 773) / 3,
    acceptance_for(2.2, 3),
    roofline=True,
)
# Reading the KV cache comes to dominate, and verifying shares it. All numbers are assumed.
LONG_CONTEXT = Profile(
    "long-context", 6, 0.05, 3, 0.12, 0.6, per_kv_token=40e-6, contexts=(256, 32768)
)
# SpecForge issue 339: 222 tok/s plain and 160 with an accept length of 1.86, at one request.
LOSES_ALONE = Profile("loses-alone", 4.3, 0.2, 6.52, 0.2, acceptance_for(1.86, 3))

# The shape of a 30B model that takes 8 of 128 experts for a token, at 3 TB/s. All is assumed.
# A few requests' drafts wake more experts, so the gain dips until a plain step wakes them all too.
MIXTURE = Profile(
    "mixture-of-experts", 4, 0.012, 1.5, 0.012, 0.75, 30e-6, experts=19, active_share=8 / 128
)

_OTHERS = (H100, SATURATING, LONG_CONTEXT, LOSES_ALONE, MIXTURE)
PROFILES = {profile.name: profile for profile in (*(table.fit() for table in TABLES), *_OTHERS)}
