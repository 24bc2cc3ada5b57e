"""Keeps what SGLang records for each KV slot as plain decoding leaves it.

The records are a token's routed experts, its indexer's choices and its weights' version. A cached
prefix hands them on, so they must be right for every request, whether or not it asks for them.
"""

import functools
from dataclasses import dataclass
from typing import Any

from sglang.srt.model_executor import model_runner
from torch import Tensor

from specdial.runtime.base import Batch, Forward, Request, Result
from specdial.runtime.upkeep.coverage import attention_ranks
from specdial.wrapping import swapped, wrap

EXPERTS, INDEXER = "routed_experts_output", "indexer_topk_output"
# By the field of a result that carries the record: the flag that turns it on.
FLAGS = {
    EXPERTS: "enable_return_routed_experts",
    INDEXER: "enable_return_indexer_topk",
    "kv_weight_version_record": "enable_prefill_weight_versions",
}
# The runner's method that makes the capturer, and the function that returns it.
CAPTURERS = {
    EXPERTS: ("init_routed_experts_capturer", "get_global_experts_capturer"),
    INDEXER: ("init_indexer_capturer", "get_global_indexer_capturer"),
}
# Before 0.5.19 these also return the rows of tokens that a step accepted after the answer's end.
COLLECTORS = ("maybe_collect_routed_experts", "maybe_collect_indexer_topk")


def _up_to_the_stop(stock: Any, req: Request) -> None:
    """A request for no new tokens has one all the same, also on a plain server."""
    with swapped(req, output_ids=req.output_ids_through_stop or req.output_ids[:1]):
        stock(req)


def _unrecorded(capturer: Any, stock: Any, *args: Any, **kwargs: Any) -> Any:
    """A draft's layers have the numbers of the target's first ones."""
    with swapped(capturer, capture=lambda *_, **__: None):
        return stock(*args, **kwargs)


@dataclass
class Moved:
    """A record on its way to the host, whose tree's accepted path has since changed slots."""

    record: Any
    slots: Tensor
    sources: Tensor

    def map_device_tensors(self, copy: Any) -> None:
        self.record.map_device_tensors(copy)
        self.slots, self.sources = copy(self.slots), copy(self.sources)

    def copy_to_cpu(self) -> None:
        """As the method above, on 0.5.12.post1."""
        self.record.copy_to_cpu()
        self.slots, self.sources = (
            each.to("cpu", non_blocking=True) for each in (self.slots, self.sources)
        )

    def finalize(self) -> None:
        self.record.finalize()
        _move_rows(self.record.host_cache, self.slots, self.sources)


def _move_rows(host_cache: Any, slots: Tensor, sources: Tensor) -> None:
    if host_cache is not None:  # only the rank that answers has one
        host_cache.buffer[slots.cpu()] = host_cache.buffer[sources.cpu()]


class Records:
    """Made before the workers exist. Without SGLang's flags it hooks nothing."""

    def __init__(self, args: Any, width: int) -> None:
        """`width` is the widest verify's."""
        self.fields = [field for field, flag in FLAGS.items() if getattr(args, flag, False)]
        self.in_target = False
        self.latest: dict[str, Any] = {}  # of this step's pass of the target. None is on the host.
        self.capturers: dict[str, Any] = {}
        for field in CAPTURERS.keys() & self.fields:
            # DP ranks share one buffer of experts.
            rows = width * attention_ranks(args) if field == EXPERTS else width
            make = functools.partial(self._make_capturer, field, rows)
            wrap(model_runner.ModelRunner, CAPTURERS[field][0], make)

    def _make_capturer(self, field: str, rows: int, stock: Any, runner: Any) -> None:
        """With room for `rows` tokens of each request. A draft's would replace the target's."""
        if runner.is_draft_worker:
            if field in self.capturers:
                wrap(runner.model, "forward", functools.partial(_unrecorded, self.capturers[field]))
            return
        with swapped(runner, max_running_requests=runner.max_running_requests * rows):
            stock(runner)
        if (capturer := getattr(model_runner, CAPTURERS[field][1])()) is not None:
            self.capturers[field] = capturer
            wrap(capturer, "on_forward_end", self._capture)

    def attach(self, scheduler: Any) -> None:
        """After the switch has wrapped the worker, since an off step may not enter it."""
        if not self.fields:
            return
        for name in COLLECTORS:
            if hasattr(scheduler, name):
                wrap(scheduler, name, _up_to_the_stop)
        target = scheduler.tp_worker.model_runner
        wrap(target, "forward", self._forward)
        wrap(scheduler.draft_worker, "forward_batch_generation", self._step)
        pool = target.token_to_kv_pool_allocator.get_kvcache()
        if hasattr(pool, "move_kv_cache"):
            wrap(pool, "move_kv_cache", self._move)

    def _capture(
        self, stock: Any, *, forward_batch: Any, cuda_graph_batch: Any, **more: Any
    ) -> Any:
        if not self.in_target:  # a draft has the same slots
            return None
        if cuda_graph_batch and forward_batch.forward_mode.is_target_verify():
            # SGLang takes it for the number of rows that each DP rank has.
            cuda_graph_batch *= forward_batch.spec_info.draft_token_num
        record = stock(forward_batch=forward_batch, cuda_graph_batch=cuda_graph_batch, **more)
        if record is not None and record.topk._is_view():  # of a buffer that passes share
            record.topk = record.topk.clone()
        return record

    def _forward(self, stock: Any, *args: Any, **kwargs: Any) -> Any:
        with swapped(self, in_target=True):
            output = stock(*args, **kwargs)
        self.latest = {field: getattr(output, field, None) for field in self.fields}
        return output

    def _move(self, stock: Any, slots: Tensor, sources: Tensor) -> Any:
        for field in self.capturers.keys() & self.latest.keys():
            if (record := self.latest[field]) is None:
                _move_rows(self.capturers[field].host_cache, slots, sources)
            else:
                self.latest[field] = Moved(record, slots, sources)
        return stock(slots, sources)

    def _step(self, stock: Forward, batch: Batch, **kwargs: Any) -> Result:
        """Several of SGLang's workers leave the records out of their result."""
        self.latest = {}
        result = stock(batch, **kwargs)
        for field, record in self.latest.items():
            if record is not None:
                setattr(result, field, record)
        self.latest = {}
        return result
