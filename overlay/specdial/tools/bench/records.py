"""The records in a result file. They are dicts, and their keys are format 2.

Format 1 has the same keys, less some of those that may be missing.

A class with `total=False` adds the keys that may be missing.
"""

from typing import Annotated, TypedDict

from msgspec import Meta

Rate = Annotated[float, Meta(gt=1e-9, lt=1e12)]
Seconds = Annotated[float, Meta(ge=0, lt=1e9)]
Count = Annotated[int, Meta(gt=0, lt=10**6)]
Load = Count | Annotated[float, Meta(gt=0, lt=10**6)]


class Own(TypedDict):
    """The setting that a running server had."""

    variant: str  # that stands for it
    flags: str
    threshold: int | None


class RunSettings(TypedDict, total=False):
    """The fields of `Plan`, and what it was run on."""

    parts: list[str]
    loads: Annotated[list[Count], Meta(min_length=1)]
    trace: Annotated[list[Count], Meta(min_length=2, max_length=2)]
    hover: int | None
    pairs: int
    seconds: float
    trace_seconds: float
    warm_up: float
    tokens: int
    temperature: float
    cold: bool
    side_by_side: bool
    answers: int | None
    ignore_eos: bool
    rates: list[float]
    rate_scales: list[float]
    arrival_seconds: float
    whole_answers: bool  # missing in format 1, whose sweep timed the start of each answer
    auto_defaults: bool
    arrivals_file: str
    flags: str | None  # None for a server that was already running
    threshold: str
    own: Own
    variants: list[str]  # that were asked for
    prompt_files: list[str]
    prompts: int


class Memory(TypedDict, total=False):
    host_mib: int | float
    gpu_mib: int | float


class VariantFacts(Memory, total=False):
    """What a variant's server says of itself."""

    sglang: str | None
    device: str | None
    ranks: int
    overlap: bool
    worker: str | None
    algorithm: str | None
    num_steps: int | None
    eagle_topk: int | None
    num_draft_tokens: int | None


class _Figures(TypedDict):
    rate: Rate  # tokens a second
    tpot_ms: list[float]  # each request's time for an output token
    ttft_ms: list[float]  # each request's time to its first token
    verifies: int
    accepted: int  # draft tokens


class Figures(_Figures, total=False):
    """What the client measures in one burst."""

    prompt_tokens: int
    cached_tokens: int
    running: int  # in a sweep, the requests that decoded together
    halves: list[float]  # in a trace, the quiet rate and the busy one
    phases: list[list[float]]  # in a trace: the start, the end and the rate of each of the three
    # Each request's time from being sent to its last token.
    latency_ms: Annotated[list[float], Meta(min_length=1)]
    held: float  # requests in flight, as a mean over time
    cut: int  # answers that reached their limit of tokens
    decode_rate: Rate  # in a sweep, tokens a second while the first batch was whole
    speed: Rate  # where arrivals are set: tokens over the sum of the requests' latencies


class Counters(TypedDict, total=False):
    """Only a server with the switch has them."""

    speculative_steps: int
    plain_steps: int
    switches: int
    accepted_tokens: int  # This and the next are there only if lookup is on.
    lookup_accepted_tokens: int


class Place(TypedDict):
    part: str
    load: Load  # requests at once, or a second for `rate`, or the scale for `arrivals`
    variant: str


class _Timed(TypedDict, total=False):
    seconds: Seconds  # of the run's own time, with what it took to prepare


class Burst(Place, Figures, Counters, _Timed):
    round: int


class Timeline(TypedDict):
    """One trace, in seconds from its start."""

    phases: list[list[float]]
    load: list[list[float]]  # a time, and the requests in flight from then on
    modes: list[list[float]]  # a time, the share of steps up to it that speculated, and the depth


class _RowExtras(TypedDict, total=False):
    lookup_share: float  # of the accepted tokens
    latency_ms: list[float] | None
    held: float


class Row(Place, _RowExtras):
    """One variant at one load, over all rounds."""

    tokens_per_second: float
    tpot_ms: list[float] | None  # the median and the 99th percentile
    ttft_ms: list[float] | None
    accept_length: float | None
    speculating: float | None  # the share of steps
    switches: int | None


class Ratio(TypedDict):
    ratio: float
    interval: list[float] | None  # None for a single pair
    pairs: int


class Comparison(Place, Ratio):
    over: str  # the variant that it is divided by
    why: str  # why that one, or empty


class Summary(TypedDict, total=False):
    """Empty until the run ends."""

    rows: list[Row]
    ratios: list[Comparison]
    crossover: float | None
    verdict: str  # one of those in `advice`
    flag: str | None
    why: str
    rerun: str | None  # the arguments for a run that would tell more
    rerun_seconds: float | None  # an estimate
    established: list[str]  # where the evidence is not enough
    of_own_setting: str | None


class CrossCheck(TypedDict):
    variant: str
    load: int
    generator: str
    our_tpot_ms: float
    their_tpot_ms: float


class Resume(TypedDict):
    """Each list is a pair of accept lengths over the same tokens: ours, and always on's."""

    requests: int
    after_resume: list[float | None]
    on_cached_prefix: list[float | None]
