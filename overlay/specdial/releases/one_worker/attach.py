"""Attaches the switch to one scheduler."""

from typing import Any

from sglang.srt.managers.io_struct import SetInternalStateReqOutput
from sglang.srt.managers.scheduler_components import dp_attn
from sglang.srt.runtime_context import get_parallel, get_schedule, get_spec

from specdial.releases.common.attach import BaseAttachment, require_known
from specdial.releases.common.launch import read_settings
from specdial.releases.one_worker.draft import Draft
from specdial.releases.one_worker.launch import why_worker
from specdial.releases.one_worker.states import GraphSizes, OffState
from specdial.releases.one_worker.steps import Steps
from specdial.wrapping import wrap

WORKERS = ("EAGLEWorkerV2", "StandaloneWorkerV2")


class Attachment(BaseAttachment):
    def __init__(self, release: str, scheduler: Any) -> None:
        settings = read_settings(get_spec())
        self.sizes = GraphSizes(settings.graph_ceiling)
        super().__init__(release, scheduler, settings, graphs=self.sizes.enabled)
        # SGLang may size the KV pool from what is left after this method.
        wrap(scheduler, "init_all_cuda_graphs", self._capture)

    def _capture(self, stock: Any) -> None:
        worker = self.scheduler.draft_worker
        require_known(type(worker).__name__, WORKERS)
        stock()
        self.draft = Draft(worker, self.switch.counters)
        self.off = OffState(worker, self.sizes, self.draft)

    def attach_steps(self) -> None:
        self.draft.choose_upkeep()
        self.steps = Steps(self.scheduler, self.off, self.draft, self.switch.counters)
        self.why = why_worker(get_schedule())
        if get_parallel().attn_dp_size > 1:
            self.share_load(dp_attn.SchedulerDPAttnAdapter, dp_attn.MLPSyncBatchInfo)

    def answer_update(self, refusal: str | None) -> Any:
        return SetInternalStateReqOutput(updated=not refusal, specdial_refusal=refusal)
