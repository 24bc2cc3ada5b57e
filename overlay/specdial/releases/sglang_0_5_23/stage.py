"""The driver of a stage of a pipelined PD prefill server. Only the last stage has a draft.

Such a server never decodes, and its peer needs the draft's state, so every step is SGLang's own.
"""

from dataclasses import dataclass
from typing import Any

from specdial.releases.sglang_0_5_23.depths import BaseDepths
from specdial.releases.sglang_0_5_23.driver import BaseDriver, CaptureSite
from specdial.runtime.base import Batch, Upkeep
from specdial.runtime.upkeep.choice import Choice
from specdial.runtime.upkeep.ways import NeverBehind
from specdial.wrapping import wrap


@dataclass
class Unswitched(NeverBehind):
    """Stands for both the draft and its upkeep."""

    name: str
    reason: str | None
    any_parked = False


class FullDepth(BaseDepths):
    def _record(self, depth: int) -> None:
        raise AssertionError("a prefill server builds no lower depth")


class StageDriver(BaseDriver):
    draft: Unswitched

    def __init__(self, choice: Choice, site: CaptureSite) -> None:
        """Its status gives the `choice`, as that of any prefill server does."""
        worker, draft = site.scheduler.draft_worker, Unswitched(choice.upkeep, choice.upkeep_reason)
        super().__init__(worker, FullDepth(worker, draft, site.sizes), draft, site.counters)
        self.choice = choice

    @property
    def upkeep(self) -> Upkeep:
        return self.draft

    @property
    def off_step(self) -> str:
        return self.choice.off_step

    def hook_worker(self) -> None:
        from sglang.srt.disaggregation.common.conn import CommonKVManager

        wrap(CommonKVManager, "get_mha_kv_ptrs_with_pp", _pair_with_draft)

    def resume(self, batch: Batch) -> None:
        """No request is ever parked."""


def _pair_with_draft(
    stock: Any, manager: Any, sent: list[int], held: list[int], state_type: Any = None
) -> tuple[Any, ...]:
    """Pairs the buffers that a stage has `sent` with those that its decode server has `held`.

    SGLang takes half of them for keys and half for values. The last stage's end with the draft's,
    so some values would land among the keys, and the answers would be wrong.
    """
    drafts = manager.kv_args.num_draft_entries
    if not drafts or state_type is not None or len(sent) != len(manager.kv_args.kv_data_ptrs):
        return tuple(stock(manager, sent, held, state_type))
    _, _, keys, values, _ = stock(manager, sent[:-drafts], held[:-drafts])
    paired, half = [*keys, *values, *held[-drafts:]], len(sent) // 2
    return sent[:half], sent[half:], paired[:half], paired[half:], half
