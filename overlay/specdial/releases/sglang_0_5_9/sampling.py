"""Where the workers of this generation accept drafts."""

from typing import Any

import torch
from sglang.srt.layers.utils import logprob
from sglang.srt.speculative import eagle_info, eagle_info_v2, ngram_info

from specdial.releases.common.sampling import KernelSampling
from specdial.runtime.base import Sampling
from specdial.wrapping import wrap

SAMPLED = "tree_speculative_sampling_target_only"


def _finite(stock: Any, logprobs: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """As in a plain step. JSON cannot hold the minus infinity of a token that a grammar bars."""
    return stock(logprobs.clamp_(min=torch.finfo(logprobs.dtype).min), *args, **kwargs)


def attach(scheduler: Any, chain: bool, width: int) -> Sampling:
    wrap(logprob, "get_top_logprobs", _finite)
    wrap(logprob, "get_token_ids_logprobs", _finite)
    greedy = dict.fromkeys((eagle_info, eagle_info_v2), "verify_tree_greedy_func")
    if scheduler.spec_algorithm.is_ngram():
        greedy = {ngram_info: "verify_tree_greedy"}
    # Some platforms lack the kernel that samples, and verify greedily.
    kernels = {
        module: (name, SAMPLED) if hasattr(module, SAMPLED) else (name,)
        for module, name in greedy.items()
    }
    return KernelSampling(scheduler, chain, width, kernels)
