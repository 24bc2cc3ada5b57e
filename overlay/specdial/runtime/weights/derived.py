"""Renews what SGLang's speculative workers have derived from weights, after an update.

Graphs hold the addresses of these copies. So SGLang's own code builds each of them again, and the
result is written over the old one.
"""

from collections.abc import Callable
from pathlib import Path
from types import FunctionType, SimpleNamespace
from typing import Any

import msgspec
import torch
from torch import Tensor

from specdial.wrapping import swapped, wrap

Runner = Any  # SGLang's ModelRunner

STACKED = ("_stacked_ctx_kv_cache", "_mxfp8_ctx_kv_cache")  # DSpark's; False until they are built
FUSED_WRITE = "_fused_kv_write_cache"
SMALL_HEADS = ("_fp8_weight_cache", "_fp8_wscale_cache", "_mxfp8_weight_cache")
LILICORR = (
    *("_attn_bias", "_fused_edge_weight", "_fused_edge_bias"),
    *("_factor_input_splits", "_rank_frac_col", "_is_top1_col"),
)
MASK_FILE = "mask_embedding.pt"


def overwrite(old: Any, new: Any) -> None:
    """Copies each tensor in `new` into the one at the same place in `old`."""
    if old is new:
        return
    if isinstance(old, Tensor):
        old.data.copy_(new)
    elif isinstance(old, dict):
        overwrite(list(old.values()), [new[key] for key in old])
    elif isinstance(old, list | tuple):
        for pair in zip(old, new, strict=True):
            overwrite(*pair)
    elif isinstance(old, msgspec.Struct):
        overwrite(msgspec.structs.astuple(old), msgspec.structs.astuple(new))
    elif isinstance(old, SimpleNamespace):
        overwrite(vars(old), vars(new))
    elif isinstance(old, FunctionType) and old.__closure__:
        for kept, built in zip(old.__closure__, new.__closure__, strict=True):
            overwrite(kept.cell_contents, built.cell_contents)


def _built(owner: Any, names: tuple[str, ...]) -> dict[str, Any]:
    values = {name: getattr(owner, name, None) for name in names}
    return {name: each for name, each in values.items() if each is not None and each is not False}


def _rebuild(
    owner: Any, names: tuple[str, ...], build: Callable[[], Any], unset: Any = None
) -> None:
    """`build` sets these attributes where they are `unset`. One that was never built stays so."""
    if old := _built(owner, names):
        with swapped(owner, **dict.fromkeys(old, unset)):
            build()
            overwrite(old, {name: getattr(owner, name) for name in old})


def leave_in_place(model: Any) -> None:
    """Some loaders drop or replace their copies, whose memory the graphs would go on reading."""

    def load(stock: Any, *args: Any, **options: Any) -> Any:
        head = getattr(model, "lilicorr", None)
        stacked = _built(model, (*STACKED, FUSED_WRITE))
        with swapped(model, **stacked), swapped(head, **_built(head, LILICORR)):
            return stock(*args, **options)

    for name in ("load_weights", "post_load_weights"):
        if hasattr(model, name):
            wrap(model, name, load)


class Derived:
    def __init__(self, target: Runner, draft: Runner, worker: Any) -> None:
        self.target, self.draft, self.worker = target, draft, worker
        self.method = draft.spec_algorithm.name
        self.mask: Tensor | None = None
        self.read_mask(Path(draft.model_config.model_path))
        leave_in_place(draft.model)

    def read_mask(self, folder: Path) -> None:
        """DFlash may bring its own embedding of the mask token, for the target's table."""
        if self.method == "DFLASH" and (folder / MASK_FILE).exists():
            self.mask = torch.load(folder / MASK_FILE, "cpu", weights_only=True)["embedding"]

    def renew(self) -> None:
        """It may gather from the other ranks, so all must call it at the same point."""
        with torch.inference_mode():  # a copy that a forward pass made can change only here
            if self.method == "DFLASH":
                self._renew_dflash()
            elif self.method == "DSPARK":
                self._renew_dspark()
            else:
                self._renew_vocabulary()

    def _renew_vocabulary(self) -> None:
        drafter = getattr(self.worker, "draft_worker", None) or self.worker
        vocabulary = getattr(drafter, "hot_token_id", None)
        if vocabulary is not None and self.draft.spec_algorithm.is_eagle3():
            vocabulary.copy_(self.draft.model.hot_token_id)
        elif vocabulary is not None and self.method == "EAGLE":  # --speculative-token-map
            _, head = self.target.model.get_embed_and_head()
            _, rows = self.draft.model.get_embed_and_head()
            rows.data.copy_(head.data[vocabulary])

    def _renew_dspark(self) -> None:
        from sglang.srt.models import dspark

        model, head = self.draft.model, self.draft.model.lm_head
        _rebuild(model, STACKED, lambda: model._stacked_ctx_kv_params(), unset=False)
        pool = self.draft.token_to_kv_pool
        _rebuild(model, (FUSED_WRITE,), lambda: model._fused_kv_write_bundle(pool))
        _rebuild(head, SMALL_HEADS, lambda: dspark.project_through_lm_head(head.weight[:1], head))
        if hasattr(
            getattr(model, "markov_head", None), "refresh_fold"
        ):  # Inkling 2's has the target's head in it
            model.markov_head.refresh_fold(head.weight, model.logits_mup_width_multiplier)

    def _renew_dflash(self) -> None:
        from sglang.srt.speculative import dflash_worker_v2

        worker = self.worker
        self._merge_mask()
        _rebuild(worker, ("_full_embed_gpu",), worker._cache_full_embed_weight)
        if (old := worker._fused_kv_helper) is not None:
            with swapped(worker, _fused_kv_helper=None):
                worker._init_fused_kv_helper()
                overwrite(old.flat_kv_weight, worker._fused_kv_helper.flat_kv_weight)
                overwrite(old.k_norm_weights, worker._fused_kv_helper.k_norm_weights)
        with dflash_worker_v2.draft_tp_context(worker.draft_parallel_layout):
            if worker.corrector is not None:
                self._renew_corrector()
            if worker.lilicorr is not None:
                self._renew_lilicorr()

    def _merge_mask(self) -> None:
        if self.mask is None:
            return
        from sglang.srt.lora.layers import unwrap_lora_layer

        table = unwrap_lora_layer(self.target.model.get_input_embeddings())
        token, shard = self.worker._mask_token_id, table.shard_indices
        if shard.org_vocab_start_index <= token < shard.org_vocab_end_index:
            table.weight.data[token - shard.org_vocab_start_index].copy_(self.mask)

    def _renew_corrector(self) -> None:
        worker, corrector = self.worker, self.worker.corrector
        plans, stacks = corrector._rollout_plans, corrector._kernel_weight_cache
        with swapped(corrector, _rollout_plans={}, _kernel_weight_cache={}):
            for (slots, *_), plan in plans.items():
                overwrite(plan, corrector._rollout_plan(slots))
            for (slots, *_), stack in stacks.items():
                overwrite(stack, corrector._kernel_weights(slots))
        corrector.refresh_derived_weights()
        if (old := worker._corrector_sampler) is not None:
            overwrite(old.token_inputs, worker._build_corrector_sampler(max_bs=0).token_inputs)

    def _renew_lilicorr(self) -> None:
        worker, head = self.worker, self.worker.lilicorr
        device, dtype = head.slot_embedding.device, head.slot_embedding.dtype
        _rebuild(head, LILICORR, lambda: head.materialize_inference_buffers(device, dtype))
        if (old := worker._draft_sampler) is not None:
            overwrite(old.token_table, worker._maybe_build_draft_sampler().token_table)
