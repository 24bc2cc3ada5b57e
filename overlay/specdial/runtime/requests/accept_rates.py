"""Makes SGLang's accept rates divide by the drafts that were proposed, at whatever depth.

SGLang takes every verify to have had the configured number. Its messages have no field for another,
so a request's count travels in the upper bits of its histogram's first entry, and `recount` takes
it out before the reply leaves.
"""

from collections.abc import Mapping
from typing import Any

from specdial.wrapping import wrap

UPPER_BITS = 1 << 32
# Releases differ in these keys of a reply, and some have two for the same figure.
HISTOGRAM = ("spec_correct_drafts_histogram", "spec_accept_histogram")
PROPOSED = ("spec_num_proposed_drafts", "spec_proposed_drafts", "spec_draft_token_num")


def recount(meta_info: dict[str, Any]) -> None:
    keys = meta_info.keys() & HISTOGRAM
    if not keys:
        return
    packed, *others = meta_info[min(keys)]
    proposed, first = divmod(packed, UPPER_BITS)
    histogram = [first, *others]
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
        self.depth = full_depth  # of the step that SGLang is about to count
        self.last_verified = self.depth

    def attach(self, scheduler: Any) -> None:
        """Once the scheduler is whole."""
        from sglang.srt.managers.schedule_batch import Req

        count = "update_spec_correct_drafts_histogram"
        wrap(Req, count if hasattr(Req, count) else "update_spec_acceptance_histogram", self._add)
        self.reporter = getattr(scheduler, "metrics_reporter", scheduler)
        wrap(self.reporter, "update_spec_metrics", self._add_batch)
        if self.reporter is not scheduler:
            wrap(self.reporter, "_active_spec_config_snapshot", self._in_use)
        processor = type(getattr(scheduler, "batch_result_processor", None))
        if hasattr(processor, "emit_decode_output"):
            wrap(processor, "emit_decode_output", self._emit)

    def _add(self, stock: Any, request: Any, accepted: int) -> None:
        stock(request, accepted)
        histogram = getattr(request, HISTOGRAM[0], None) or request.spec_acceptance_histogram
        histogram[0] += (self.widths[self.depth] - 1) * UPPER_BITS

    def _add_batch(self, stock: Any, requests: int, *args: Any, **options: Any) -> None:
        reporter = self.reporter
        earlier = reporter.specdial_proposed if reporter.spec_num_forward_ct else 0
        reporter.specdial_proposed = earlier + requests * (self.widths[self.depth] - 1)
        self.last_verified = self.depth
        stock(requests, *args, **options)

    def _in_use(self, stock: Any) -> dict[str, int]:
        """Between steps the worker holds the full depth."""
        depth = self.last_verified
        if depth == self.full_depth:
            return dict(stock())
        return {"num_steps": depth, "num_draft_tokens": self.widths[depth]}

    def _emit(self, stock: Any, processor: Any, result: Any, batch: Any) -> None:
        """Under a grammar, a result may be counted in the middle of the next step."""
        if step := getattr(result, "specdial_step", None):
            self.depth = step.depth
        stock(processor, result, batch)
