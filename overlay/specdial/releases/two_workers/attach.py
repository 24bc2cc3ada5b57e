"""Attaches the switch to one scheduler."""

from typing import Any

from sglang.srt.managers.io_struct import SetInternalStateReqOutput
from sglang.srt.managers.scheduler_dp_attn_mixin import MLPSyncBatchInfo

from specdial.releases.common.attach import BaseAttachment, require_known
from specdial.releases.common.launch import read_settings
from specdial.releases.two_workers import plain
from specdial.releases.two_workers.launch import why_worker
from specdial.releases.two_workers.steps import WORKERS
from specdial.runtime.graphs import speculative_sizes


class Attachment(BaseAttachment):
    def __init__(self, release: str, scheduler: Any) -> None:
        args = scheduler.server_args
        settings = read_settings(args)
        super().__init__(release, scheduler, settings, graphs=not args.disable_cuda_graph)
        self.off_sizes = list(args.cuda_graph_bs)
        args.cuda_graph_bs = speculative_sizes(self.off_sizes, settings.graph_ceiling)
        if not args.disable_cuda_graph:
            plain.reserve_memory(self.off_sizes)

    def attach_steps(self) -> None:
        scheduler = self.scheduler
        steps = WORKERS[require_known(type(scheduler.draft_worker).__name__, WORKERS)]
        target = plain.PlainTarget(scheduler.tp_worker, self.off_sizes)
        self.steps = steps(scheduler, target, self.switch.counters)
        self.draft, self.why = self.steps.draft, why_worker(scheduler.server_args)
        if scheduler.server_args.enable_dp_attention:
            self.share_load(scheduler, MLPSyncBatchInfo)

    def answer_update(self, refusal: str | None) -> Any:
        return SetInternalStateReqOutput(not refusal, {"specdial_refusal": refusal})
