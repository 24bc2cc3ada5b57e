"""What differs between the releases of this generation, as a scheduler sees them."""

import contextlib
import importlib
from collections.abc import Iterator
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from sglang.srt import runtime_context
from sglang.srt.runtime_context import get_exec, get_parallel
from sglang.srt.speculative import eagle_utils, eagle_worker_v2
from torch import Tensor

from specdial.errors import SpecdialError
from specdial.runtime.base import ModelRunner, Request, Worker

TREE_KERNEL = "tree_speculative_sampling_target_only"
CHAIN_KERNEL = "chain_speculative_sampling_triton"

# From 1.0.1 verify applies penalties and logit processors exactly, at every node.
HAS_PIPELINE = find_spec("sglang.srt.sampling.sampling_pipeline") is not None
# From 1.0.1 a worker enters the draft's scope itself while it builds a state.
HAS_SCOPE = hasattr(eagle_worker_v2, "draft_model_scope")
# From 0.5.20 a Qwen draft can share its sparse index between its steps.
SHARES_QWEN_INDEX = hasattr(eagle_worker_v2, "_qsa_index_share_requested")


@contextlib.contextmanager
def draft_scope(drafter: Worker) -> Iterator[None]:
    """The parallel groups and backends under which SGLang runs an EAGLE draft."""
    with _draft_groups(drafter), contextlib.ExitStack() as stack:
        if HAS_SCOPE:
            stack.enter_context(eagle_worker_v2.draft_model_scope())
        else:
            stack.enter_context(eagle_worker_v2.speculative_moe_backend_context())
            stack.enter_context(eagle_worker_v2.speculative_moe_a2a_backend_context())
        yield


def _draft_groups(drafter: Worker) -> Any:
    if hasattr(drafter, "parallel_layout"):
        return eagle_worker_v2.draft_tp_context(drafter.parallel_layout)
    if not hasattr(drafter, "draft_tp_context"):  # 0.5.22
        return eagle_worker_v2.draft_tp_context(drafter.draft_owns_attention)
    group = drafter.draft_runner.tp_group
    if hasattr(drafter, "draft_owns_attention"):  # 0.5.21
        return drafter.draft_tp_context(group, owns_attention=drafter.draft_owns_attention)
    return drafter.draft_tp_context(group)


def shards_slots(runner: ModelRunner) -> bool:
    ids = getattr(runner, "runner_ids", None) or runner.kv_index_translator
    return bool(ids.is_translating or get_parallel().attn_dcp_size > 1)


def keeps_extra_states() -> bool:
    """Whether a hybrid's radix cache has a buffer of its own for checkpoints."""
    if hasattr(runtime_context, "mamba_extra_buffer_enabled"):  # 0.5.19
        return bool(runtime_context.mamba_extra_buffer_enabled())
    return bool(get_exec().mamba.enable_mamba_extra_buffer)


def ring_indices(runner: ModelRunner, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Where these requests' recurrent states are, and their rings of ReplaySSM."""
    requests = runner.req_to_token_pool
    slots = requests.get_mamba_indices(rows)
    if not hasattr(runner, "runner_ids"):  # 0.5.23
        return slots, rows.int()
    ids = runner.runner_ids
    return ids.state_ids(requests.state_sub_pool).ids(slots), ids.request_ids().ids(rows).int()


def without_groups(attention_tp_size: int) -> Any:
    """For `doctor`, which has no process groups. 0.5.19 reads this size from them."""
    if hasattr(type(get_parallel()), "stamp_derived_widths"):
        return get_parallel().override(attn_tp_size=attention_tp_size)
    return contextlib.nullcontext()


def seed_width(drafter: Worker) -> int:
    """Of the sparse indexer's choices that a draft hands to its next step."""
    return int(getattr(drafter, "dsa_seed_topk_width", None) or drafter.dsa_index_topk)


def accepting_kernels() -> dict[ModuleType, tuple[str, ...]]:
    """By the module in which verify looks them up. Before 0.5.23 it imports two at each call."""
    greedy = "verify_tree_greedy_func"
    if hasattr(eagle_utils, TREE_KERNEL):
        return {eagle_utils: (greedy, TREE_KERNEL, CHAIN_KERNEL)}
    homes = ["sglang.kernels.ops.speculative.reject_sampling", "sgl_kernel"]
    imported = eagle_utils.eagle_sample.__code__.co_names
    if not set(homes) <= set(imported):
        raise SpecdialError("specdial cannot find the kernels with which this SGLang samples.")
    if eagle_utils._is_cuda and (compiled := "sglang.kernels.ops.speculative.sampling") in imported:
        homes[1] = compiled
    elif eagle_utils._is_npu:
        homes = ["sgl_kernel_npu.sample"]
    found = {eagle_utils: (greedy,)}
    # Some platforms lack a kernel that samples, and verify greedily.
    return found | {
        module: tuple(name for name in (TREE_KERNEL, CHAIN_KERNEL) if hasattr(module, name))
        for module in map(importlib.import_module, homes)
    }


def edits_logits(info: Any) -> bool:
    """Whether a batch's sampling does more than pick a token from the logits as they are."""
    if getattr(info, "sampling_mask_batch_indices", None) is not None:
        return True
    if facts := getattr(info, "facts", None):
        return bool(facts.edits_logits)
    return bool(info.has_custom_logit_processor or getattr(info, "has_watermark_candidates", False))


def set_chunk(req: Request, start: int, end: int, table: Tensor) -> None:
    """The request's next prefill takes this part of its prompt. `table` has the slots before it."""
    if not hasattr(req, "set_extend_range"):  # from 0.5.22
        req.prefix_len, req.extend_end = start, end
        return
    if start:
        req.prefix_indices = table[req.kv.req_pool_idx, :start].long()
    req.set_extend_range(start, end)
