"""Attaches the switch to one scheduler."""

from typing import Any

from sglang.srt.layers.dp_attention import get_attention_tp_rank
from sglang.srt.managers.io_struct import SetInternalStateReqOutput
from sglang.srt.managers.scheduler_dp_attn_mixin import MLPSyncBatchInfo

from specdial.releases.common.attach import BaseAttachment, require_known
from specdial.releases.two_workers import depths, names
from specdial.releases.two_workers.launch import why_worker
from specdial.releases.two_workers.steps import WORKERS
from specdial.runtime.graphs import speculative_sizes


class Attachment(BaseAttachment):
    accepted_field = names.ACCEPTED

    def __init__(self, release: str, scheduler: Any) -> None:
        args = scheduler.server_args
        super().__init__(release, scheduler, args, graphs=not args.disable_cuda_graph)
        self.off_sizes, ceiling = list(args.cuda_graph_bs), self.switch.settings.graph_ceiling
        args.cuda_graph_bs = speculative_sizes(self.off_sizes, ceiling)
        if not args.disable_cuda_graph:
            depths.reserve_memory(self.off_sizes, ceiling, self.widths)

    def attach_steps(self) -> None:
        scheduler = self.scheduler
        steps = WORKERS[require_known(type(scheduler.draft_worker).__name__, WORKERS)]
        self.steps = steps(scheduler, self.switch.counters)
        self.draft, self.why = self.steps.draft, why_worker(scheduler.server_args)
        self.steps.depths = depths.Depths(
            scheduler.draft_worker, self.draft, self.widths, self.off_sizes
        )
        if scheduler.server_args.enable_dp_attention:
            self.share_load(scheduler, MLPSyncBatchInfo)

    def speaks_for_its_requests(self) -> bool:
        return bool(get_attention_tp_rank() == 0)

    def answer_update(self, refusal: str | None) -> Any:
        return SetInternalStateReqOutput(not refusal, {"specdial_refusal": refusal})
