"""Stops SGLang's extend of a draft once its attention has run, before its experts and its head.

It serves a draft whose cache needs the metadata of attention, such as a sparse indexer's keys.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.model_executor.forward_context import get_attn_backend

from specdial.catalog import features
from specdial.runtime.upkeep.forward_fill import join_side_streams, stopping_after
from specdial.wrapping import swapped

STATEFUL = ("Mamba", "LinearAttention", "Conv")  # in the names of layers that keep a state


class Uncut(Exception):
    """The draft ran to its end without calling the backend."""


def why_not(model: Any) -> str | None:
    """Whatever follows the first attention must keep nothing between steps."""
    if reason := features.why_not(features.CUT_FILL):
        return reason
    modules = list(model.modules())
    if len({each.layer_id for each in modules if isinstance(each, RadixAttention)}) != 1:
        return "the draft does not have exactly one layer of attention"
    if any(part in type(each).__name__ for each in modules for part in STATEFUL):
        return "the draft has a layer with a state of its own"
    return None


def run(worker: Any, extend: Any, *args: Any, **kwargs: Any) -> None:
    """`worker` is the draft's. The graphs of its extend were captured by `capturing`."""
    runner = worker.draft_runner
    backends = {runner.attn_backend, worker.draft_extend_attn_backend} - {None}
    with (
        swapped(runner, prefill_cuda_graph_runner=None),  # those have the whole draft
        stopping_after(list(backends), ("forward",)),
        stopping_after([worker.cuda_graph_runner_for_draft_extend], ("_replay_graph",)),
    ):
        extend(*args, **kwargs)
        raise Uncut


@contextlib.contextmanager
def capturing(model: Any) -> Iterator[None]:
    """In this block the draft's forward pass ends at attention."""
    stock = model.forward

    def forward(tokens: Any, positions: Any, batch: Any, **kwargs: Any) -> Any:
        before = dict(vars(batch))  # a stopped layer leaves its residual there
        with stopping_after([get_attn_backend()], ("forward",)):
            stock(tokens, positions, batch, **kwargs)
        join_side_streams(model)
        vars(batch).update(before)
        return LogitsProcessorOutput(next_token_logits=None)

    with swapped(model, forward=forward):
        yield
