"""The n-gram side of the switch: no lookup while off, but the trie still learns the text."""

from typing import Any

from specdial.catalog.methods import TRIE
from specdial.control.status import Counters
from specdial.runtime.upkeep.ways import NeverBehind
from specdial.wrapping import swapped, wrap

FEED_EVERY = 64  # tokens of a request. SGLang inserts on a thread, so a resume waits for few.


class Trie(NeverBehind):
    """The upkeep of n-gram's trie."""

    name = TRIE
    reason = None

    def __init__(self, worker: Any, group: Any, counters: Counters) -> None:
        self.worker = worker
        self.group = group
        self.counters = counters
        self.runner = worker.model_runner
        self.table = self.runner.req_to_token_pool.req_to_token
        self.trie = getattr(worker, "ngram_corpus", None) or worker.ngram_cache
        self.reach = getattr(worker, "max_trie_depth", None) or worker.branch_length
        self.full_width = worker.draft_token_num
        self.unfed: dict[Any, int] = {}  # for each request, its output's length when last fed
        wrap(worker, "_prepare_draft_tokens", self._propose)
        wrap(self.trie, "batch_get", self._look_up)
        wrap(worker, "clear_cache_pool", self._flush)

    @property
    def any_parked(self) -> bool:
        return bool(self.unfed)

    def build(self, width: int) -> None:
        """New buffers, for verifying this many tokens."""
        self.worker.draft_token_num = width
        self.worker._init_preallocated_tensors()

    def forget(self) -> None:
        self.unfed = {}

    def _flush(self, stock: Any) -> None:
        self.forget()
        self.trie.synchronize()  # or text that is still queued would outlive the flush
        stock()

    def at_full_width(self) -> Any:
        """The trie's answers, and the tokens that one step leaves for the next, keep one width."""
        return swapped(self.worker, draft_token_num=self.full_width)

    def _propose(self, stock: Any, batch: Any) -> Any:
        """Parents come before their children, so the first nodes of a tree are a tree."""
        width, full = self.worker.draft_token_num, self.full_width
        with self.at_full_width():
            tokens, mask = stock(batch)
        narrowed = mask.reshape(-1, full, full)[:, :width, :width]
        return tokens.reshape(-1, full)[:, :width].flatten(), narrowed.flatten()

    def _look_up(self, stock: Any, *args: Any) -> Any:
        self.counters.draft_forwards += 1
        return stock(*args)

    def after_decode(self, batch: Any, *_: Any) -> None:
        """After each off step. A request that has left the batch is fed to its end."""
        before, self.unfed = self.unfed, {}
        due = {}
        for req in batch.reqs:
            done = len(req.output_ids)
            fed = before.pop(req, done - 1)
            if done - fed >= FEED_EVERY:
                due[req], fed = fed, done
            self.unfed[req] = fed
        self._feed({**before, **due})

    def resume(self, _: Any) -> None:
        self._feed(self.unfed)
        self.unfed = {}

    def _feed(self, fed_by_request: dict[Any, int]) -> None:
        if not fed_by_request:
            return
        self.trie.batch_put([self._text(req, fed) for req, fed in fed_by_request.items()])
        if hasattr(self.trie, "erase_match_state"):  # it would miss what has just been put in
            self.trie.erase_match_state([req.rid for req in fed_by_request])

    def _text(self, req: Any, fed: int) -> list[int]:
        """With the tokens before it that a sequence of the trie can start from."""
        start = fed - self.reach
        prompt = req.origin_input_ids_unpadded[start:] if start < 0 else []
        return [*prompt, *req.output_ids[max(start, 0) :]]
