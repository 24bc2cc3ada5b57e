"""Where the workers of this generation accept drafts."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.speculative import eagle_worker_common
from torch import Tensor

from specdial.releases.sglang_0_5_23.names import HAS_PIPELINE, accepting_kernels
from specdial.runtime.base import Batch, Request, Sampling
from specdial.runtime.requests.declining import keep_roots, on_device
from specdial.wrapping import replace, swapped, wrap


def attach(scheduler: Any, chain: bool, width: int) -> Sampling:
    if HAS_PIPELINE:
        return PipelineSampling(scheduler)
    from specdial.releases.common.sampling import KernelSampling

    sampling = KernelSampling(scheduler, chain, width, accepting_kernels())
    sampling.counts_model_eos = True
    return sampling


class PipelineSampling:
    """Cuts requests short after SGLang's accept, before it commits their tokens."""

    def __init__(self, scheduler: Any) -> None:
        from sglang.srt.sampling import sampling_params_pool
        from sglang.srt.speculative.eagle_post_verify_graphs import EaglePostVerifyGraphs

        self.sampler = scheduler.tp_worker.model_runner.sampling_pipeline.sampler
        self.rows: tuple[int, ...] = ()
        wrap(EaglePostVerifyGraphs, "_key", self._graph_key)
        replace(sampling_params_pool, _any_row_with_seed=_any_row_with_seed)

    def prepare(self, reqs: list[Request]) -> None:
        pass

    @contextlib.contextmanager
    def declining(self, batch: Batch, rows: tuple[int, ...]) -> Iterator[None]:
        # Only for this block, so that other steps pay for no hook.
        accept = functools.partial(self._accept, eagle_worker_common.eagle_sample)
        with swapped(self, rows=rows), swapped(eagle_worker_common, eagle_sample=accept):
            yield

    def _graph_key(self, stock: Any, *args: Any) -> Any:
        """Without a key the accept runs outside SGLang's graph for it."""
        return None if self.rows else stock(*args)

    def _accept(
        self,
        stock: Any,
        verify: Any,
        batch: Batch,
        output: Any,
        logits: Tensor,
        info: Any,
        **kwargs: Any,
    ) -> Any:
        if not self.rows:
            return stock(verify, batch, output, logits, info, **kwargs)
        if logits is output.next_token_logits:  # each rank may hold only a part of the vocabulary
            logits = output.gather_vocab_shard()
        width = verify.draft_token_num
        roots = LogitsProcessorOutput(next_token_logits=logits[::width].contiguous().clone())
        # The sampler keeps the ranks in agreement, as it does in plain decoding.
        tokens = self.sampler(roots, info, False, None, None, batch.seq_lens)
        output.sampling_mask_output = roots.sampling_mask_output
        predict, lengths, accept_index = stock(verify, batch, output, logits, info, **kwargs)
        rows = on_device(self.rows, predict.device)
        keep_roots(rows, tokens, predict, accept_index)
        return predict, lengths.index_fill(0, rows, 1), accept_index


def _any_row_with_seed(has_seed: Any, top_ks: Any) -> bool:
    """SGLang's own says no under speculation. Here a seeded request is sampled plainly."""
    return bool((has_seed & (top_ks > 1)).any())
