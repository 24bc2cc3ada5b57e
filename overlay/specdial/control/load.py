"""What the switch is told about a batch."""

from typing import NamedTuple


class Load(NamedTuple):
    """What a step is decided from. Under DP attention, the largest of each field over all ranks."""

    running: int  # requests that are decoding
    total: int  # those, and the ones that this prefill admits
    unverifiable: int = 0  # 1 + an index into UNVERIFIABLE, or 0
    declining: int = 0  # of the total, those that accept no drafts. DP ranks agree on all or none.

    @property
    def all_decline(self) -> bool:
        return self.declining >= self.total > 0


OPT_OUT = "speculate: false"
BEAMS = "beam search"
# What a verify step would honour only roughly, or not at all. Which apply depends on the worker.
UNVERIFIABLE = (
    "min_p",
    "penalties",
    "min_new_tokens",
    "sampling_seed",
    "custom_logit_processor",
    "return_logprob",
    "a grammar with ignore_eos",
    OPT_OUT,
    BEAMS,
    "images",  # only in a prefill, which the fill cannot take
    "return_hidden_states",
)
IMAGES = UNVERIFIABLE.index("images") + 1
# A batch reports only its largest code, and this one also takes it out of the graphs: keep it last.
HIDDEN_STATES = UNVERIFIABLE.index("return_hidden_states") + 1
