"""The self-check's requests, in this generation's terms."""

from typing import Any

from sglang.srt.managers.schedule_batch import Req

from specdial.releases.common.rehearsal import BaseRehearsal
from specdial.runtime.selfcheck.script import Text


class Rehearsal(BaseRehearsal):
    def request(self, name: str, prompt: Text, params: Any) -> Any:
        vocabulary = self.scheduler.model_config.vocab_size
        req = Req(name, "", list(prompt), params, vocab_size=vocabulary)
        req.logprob_start_len = -1
        req.init_next_round_input(self.scheduler.tree_cache)
        return req

    def cut(self, req: Any, start: int, end: int) -> None:
        if start:
            table = self.scheduler.req_to_token_pool.req_to_token
            req.prefix_indices = table[req.req_pool_idx, :start].long()
        req.fill_ids = req.origin_input_ids[:end]
        req.set_extend_input_len(end - start)

    def prefill_batch(self, reqs: list[Any], chunked: Any = None) -> Any:
        overlap = self.scheduler.enable_overlap
        return self.new_batch(reqs, chunked_req=chunked, enable_overlap=overlap)

    def launch(self, batch: Any) -> Any:
        scheduler = self.scheduler
        # 0.5.12 makes this stream when its event loop starts, and then replaces this one.
        vars(scheduler).setdefault("schedule_stream", self.device.current_stream())
        return scheduler.run_batch(scheduler.maybe_prepare_mlp_sync_batch(batch))

    def commit(self, req: Any, length: int) -> None:
        req.kv_committed_len = length
