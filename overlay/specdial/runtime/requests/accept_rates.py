"""Makes SGLang's accept rates divide by the drafts that were proposed, at whatever depth.

SGLang takes every verify to have had the configured number. Its messages have no field for another,
so a request's count travels in the upper bits of its histogram's first entry, and `recount` takes
it out before the reply leaves. The count is kept as `offset + drafts * verifies`, so that it needs
no work while a request stays at one depth.
"""

from collections.abc import Mapping
from typing import Any

from specdial.runtime.base import NO_STEP, Request, Step
from specdial.wrapping import wrap

# The units of the drafts in a verify and of the offset. An entry has to fit in 64 bits.
DRAFTS, OFFSET = 1 << 22, 1 << 32
# Releases differ in these keys of a reply, and some have two for the same figure.
HISTOGRAM = ("spec_correct_drafts_histogram", "spec_accept_histogram")
PROPOSED = ("spec_num_proposed_drafts", "spec_proposed_drafts", "spec_draft_token_num")


def _unpack(packed: list[int]) -> tuple[int, list[int]]:
    """The drafts that were proposed, and SGLang's own histogram."""
    offset, rest = divmod(packed[0], OFFSET)
    drafts, first = divmod(rest, DRAFTS)
    own = [first, *packed[1:]]
    return offset + drafts * sum(own), own


def recount(meta_info: dict[str, Any]) -> None:
    keys = meta_info.keys() & HISTOGRAM
    if not keys:
        return
    proposed, histogram = _unpack(meta_info[min(keys)])
    meta_info.update(dict.fromkeys(keys, histogram))
    meta_info.update(dict.fromkeys(meta_info.keys() & PROPOSED, proposed))
    accepted = sum(length * verifies for length, verifies in enumerate(histogram))
    meta_info["spec_accept_rate"] = accepted / max(proposed, 1)
    # SGLang's own includes the tokens of off steps.
    meta_info["spec_accept_length"] = 1 + accepted / sum(histogram)


class ProposedDrafts:
    """Counts them wherever SGLang counts a verify, for its request and for the metrics."""

    def __init__(self, widths: Mapping[int, int], full_depth: int) -> None:
        self.widths, self.full_depth = widths, full_depth
        self.step = NO_STEP  # the one that SGLang is about to count
        self.last_verified = full_depth
        self.drafts = 0  # for each request in that verify

    def attach(self, scheduler: Any) -> None:
        """Once the scheduler is whole."""
        self.reporter = getattr(scheduler, "metrics_reporter", scheduler)
        self.reporter.specdial_proposed = 0
        if self.reporter is not scheduler:
            wrap(self.reporter, "_active_spec_config_snapshot", self._in_use)
        processor = type(getattr(scheduler, "batch_result_processor", None))
        if hasattr(processor, "emit_decode_output"):
            wrap(processor, "emit_decode_output", self._emit)

    def expect(self, step: Step, reqs: list[Request]) -> None:
        """Before SGLang counts a verify. It may be left out while the step is the same object."""
        self.step = step
        if not step.depth:
            return
        self.last_verified = step.depth
        self.drafts = drafts = self.widths[step.depth] - 1
        for req in reqs:
            histogram = getattr(req, HISTOGRAM[0], None)
            if histogram is None:
                histogram = req.spec_acceptance_histogram
            if not histogram:
                histogram.append(drafts * DRAFTS)
            elif histogram[0] % OFFSET // DRAFTS != drafts:
                proposed, own = _unpack(histogram)
                histogram[0] = (proposed - drafts * sum(own)) * OFFSET + drafts * DRAFTS + own[0]

    def add_batch(self, requests: int) -> None:
        """For the metrics. SGLang begins its own count again after each line of its log."""
        reporter = self.reporter
        earlier = reporter.specdial_proposed if reporter.spec_num_forward_ct else 0
        reporter.specdial_proposed = earlier + requests * self.drafts

    def _in_use(self, stock: Any) -> dict[str, int]:
        """Between steps the worker holds the full depth."""
        depth = self.last_verified
        if depth == self.full_depth:
            return dict(stock())
        return {"num_steps": depth, "num_draft_tokens": self.widths[depth]}

    def _emit(self, stock: Any, processor: Any, result: Any, batch: Any) -> None:
        """Under a grammar, a result may be counted in the middle of the next step."""
        if step := getattr(result, "specdial_step", None):
            self.expect(step, batch.reqs)
        stock(processor, result, batch)
