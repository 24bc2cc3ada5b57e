"""The functions of sgl-kernel's CPU build, which PyPI lacks, under the names that SGLang calls."""

from typing import Any

import torch
from torch import Tensor

from specdial.cpu import slots, trees

__all__ = [
    "assign_draft_cache_locs_contiguous_cpu",
    "assign_extend_cache_locs_cpu",
    "assign_req_to_token_pool_cpu",
    "build_tree_kernel_efficient_cpu",
    "fill_accept_out_cache_loc_cpu",
    "fill_bonus_tokens_cpu",
    "rotate_input_ids_cpu",
    "top_k_renorm_prob",
    "top_p_renorm_prob",
    "tree_speculative_sampling_target_only",
    "verify_tree_greedy_cpu",
]

assign_draft_cache_locs_contiguous_cpu = slots.assign_draft_cache_locs_page_size_1.function
assign_req_to_token_pool_cpu = slots.assign_req_to_token_pool.function
build_tree_kernel_efficient_cpu = trees.build_tree
fill_bonus_tokens_cpu = slots.fill_last_accepted.function
top_k_renorm_prob = trees.top_k_renorm_prob
top_p_renorm_prob = trees.top_p_renorm_prob
tree_speculative_sampling_target_only = trees.verify_sampling
verify_tree_greedy_cpu = trees.verify_greedy


def assign_extend_cache_locs_cpu(
    reqs: Tensor, table: Tensor, starts: Tensor, ends: Tensor, out: Tensor, _width: int
) -> None:
    found = slots.read_slots(reqs, table, starts, ends)
    out[: len(found)] = found


def fill_accept_out_cache_loc_cpu(accept_index: Tensor, written: Tensor, out: Tensor) -> None:
    accepted = accept_index[accept_index >= 0].long()
    out[: len(accepted)] = written[accepted]


def rotate_input_ids_cpu(
    tokens: Tensor, starts: Tensor, lens: Tensor, guesses: Tensor, places: Tensor | None
) -> None:
    """Shifts each request's tokens back by one, and puts its guess last, or at its place."""
    lasts = (starts + lens - 1).long()
    shifted = tokens.roll(-1)
    shifted[lasts] = tokens[lasts]
    shifted[lasts if places is None else places.long()] = guesses.flatten().to(tokens.dtype)
    tokens.copy_(shifted)


def gather_rows(rows: Tensor, *buffers: Tensor | None) -> tuple[Tensor | None, ...]:
    return tuple(None if buffer is None else buffer[rows] for buffer in buffers)


def min_p_renorm_prob(probs: Tensor, min_ps: Tensor) -> Tensor:
    kept = probs * (probs >= probs.amax(-1, keepdim=True) * min_ps[:, None])
    return torch.nn.functional.normalize(kept, p=1, dim=-1)


SAMPLING: dict[str, Any] = {
    "min_p_renorm_prob": min_p_renorm_prob,
    "top_k_renorm_prob": top_k_renorm_prob,
    "top_p_renorm_prob": top_p_renorm_prob,
    "tree_speculative_sampling_target_only": tree_speculative_sampling_target_only,
}
