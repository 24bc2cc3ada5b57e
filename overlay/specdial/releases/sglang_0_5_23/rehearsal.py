"""The self-check's requests, in this generation's terms."""

from array import array
from contextlib import AbstractContextManager
from typing import Any

from sglang.srt.managers.schedule_batch import Req
from sglang.srt.runtime_context import get_spec

from specdial.releases.common.lookup_flags import is_alone
from specdial.releases.common.rehearsal import BaseRehearsal
from specdial.releases.sglang_0_5_23 import lora
from specdial.releases.sglang_0_5_23.driver import BaseDriver
from specdial.releases.sglang_0_5_23.names import set_chunk
from specdial.runtime.lookup.proposer import Lookup
from specdial.runtime.selfcheck.script import Text
from specdial.wrapping import swapped


class Rehearsal(BaseRehearsal):
    def request(self, name: str, prompt: Text, params: Any) -> Any:
        vocabulary = self.scheduler.model_config.vocab_size
        req = Req(name, "", array("q", prompt), params, vocab_size=vocabulary)
        req.logprob_start_len = -1
        req.init_next_round_input(self.scheduler.tree_cache)
        self.cut(req, 0, len(prompt))
        return req

    def give_adapters(self, reqs: list[Any], first: int) -> None:
        if (manager := self.target.lora_manager) is not None:
            ids = lora.for_self_check(manager)
            manager.fetch_new_loras(set(ids))  # With overlapped loading, no step would.
            for place, req in enumerate(reqs, first):
                req.lora_id = ids[place % len(ids)]

    @property
    def unchecked(self) -> list[str]:
        manager = self.target.lora_manager
        lacks_one = manager is not None and not manager.lora_refs
        return ["LoRA, since --lora-paths names no adapter"] * lacks_one

    def cut(self, req: Any, start: int, end: int) -> None:
        set_chunk(req, start, end, self.scheduler.req_to_token_pool.req_to_token)

    def prefill_batch(self, reqs: list[Any], chunked: Any = None) -> Any:
        scheduler = self.scheduler
        if not hasattr(scheduler, "sampling_params_pool"):  # before 1.0.1
            return self.new_batch(
                reqs, chunked_req=chunked, enable_overlap=scheduler.enable_overlap
            )
        batch = self.new_batch(reqs, chunked_req=chunked)
        scheduler.sampling_params_pool.write(reqs)
        return batch

    def launch(self, batch: Any) -> Any:
        scheduler = self.scheduler
        # 0.5.19 makes this stream when its event loop starts, and then replaces this one.
        vars(scheduler).setdefault("schedule_stream", self.device.current_stream())
        result = scheduler.run_batch(scheduler.dp_attn_adapter.maybe_prepare_mlp_sync_batch(batch))
        if hasattr(scheduler, "_on_step_processed"):  # its pools count the steps in flight
            scheduler._on_step_processed(batch, result)
        return result

    def commit(self, req: Any, length: int) -> None:
        req.kv.kv_committed_len = length

    def proposing(self) -> AbstractContextManager[None]:
        worker = self.scheduler.draft_worker
        if isinstance(self.driver, BaseDriver) and self.driver.lookup and is_alone(get_spec()):
            return self._proposing_for_lookup(self.driver.lookup)
        if hasattr(worker, "_proposer"):
            return self._proposing_for_dspark(worker._proposer)
        if hasattr(worker, "_accept_block"):
            return self._proposing_for_dflash()
        return super().proposing()

    def _proposing_for_lookup(self, lookup: Lookup) -> AbstractContextManager[None]:
        stock = lookup.propose

        def propose(*args: Any) -> Any:
            proposal = stock(*args)
            self.director.rewrite(proposal.guesses)
            return proposal

        return swapped(lookup, propose=propose)

    def _proposing_for_dspark(self, proposer: Any) -> AbstractContextManager[None]:
        stock = proposer.propose

        def propose(**given: Any) -> Any:
            proposal = stock(**given)
            self.director.rewrite(proposal.draft_block.draft_tokens)
            if proposal.verify_ids is not None:
                self.director.rewrite(proposal.verify_ids[:, 1:])
            return proposal

        return swapped(proposer, propose=propose)

    def _proposing_for_dflash(self) -> AbstractContextManager[None]:
        from sglang.srt.speculative import dflash_worker_v2

        stock = dflash_worker_v2.DFlashVerifyInput

        def verify_input(**given: Any) -> Any:
            # They are a view of the block that the worker accepts from.
            self.director.rewrite(given["draft_token"].view(-1, given["draft_token_num"])[:, 1:])
            return stock(**given)

        return swapped(dflash_worker_v2, DFlashVerifyInput=verify_input)
