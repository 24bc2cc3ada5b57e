"""Runs the self-check's requests through the scheduler's own `run_batch`.

Results are not handed back to the scheduler, so nothing is streamed, cached, sent to a peer or
counted in its metrics. That also lets a PD decode server, which takes no prompts, run them.
"""

import contextlib
import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.sampling.sampling_params import SamplingParams
from sglang.srt.utils import DynamicGradMode
from torch import Tensor

from specdial.control.policy import FixedPolicy
from specdial.releases.common import proposals
from specdial.runtime.base import Driver
from specdial.runtime.selfcheck.comparison import STEPS, Outcome, decoded_tokens
from specdial.runtime.selfcheck.script import Cue, Script, Text, cues
from specdial.wrapping import swapped

UNREACHED = 1 << 20  # tokens: a request that finished would be put in the radix cache
# The scheduler's counts of what it has run. A release has some of them.
COUNTS = ("forward_ct", "processed_tokens_counter")
WINNING = 1e4  # a logit that beats any other, and fits in every type


class Pass(NamedTuple):
    """One pass of the target, by [request, node]."""

    logits: Sequence[Tensor]
    tokens: list[list[int]]
    depths: list[list[int]]  # below the request's first node


class BaseRehearsal(ABC):
    def __init__(self, scheduler: Any, driver: Driver, policy: FixedPolicy, chunk: int) -> None:
        """`chunk` is the most tokens that one pass may prefill."""
        self.scheduler = scheduler
        self.driver = driver
        self.policy = policy
        self.target = scheduler.tp_worker.model_runner
        self.device = torch.get_device_module(self.target.device)
        self.chunk = max(chunk // scheduler.page_size, 1) * scheduler.page_size
        self.director = proposals.Director(scheduler.model_config.vocab_size)
        self.last_pass: Pass

    @abstractmethod
    def request(self, name: str, prompt: Text, params: Any) -> Any:
        """A Req that is ready to be prefilled whole."""

    @abstractmethod
    def cut(self, req: Any, start: int, end: int) -> None:
        """Its next prefill takes this part of its prompt. What comes before is written."""

    @abstractmethod
    def prefill_batch(self, reqs: list[Any], chunked: Any = None) -> Any:
        """`chunked` is the request that has more of its prompt to come."""

    @abstractmethod
    def launch(self, batch: Any) -> Any:
        """Agrees on the step with the other DP ranks, and runs it."""

    @abstractmethod
    def commit(self, req: Any, length: int) -> None:
        """Notes that this many of the request's positions are written."""

    def give_adapters(self, reqs: list[Any], first: int) -> None:  # noqa: B027
        """LoRA's, by each request's place among the prompts. `first` is that of the first."""

    @property
    def unchecked(self) -> list[str]:
        """What its requests cannot show, and why."""
        return []

    def proposing(self) -> contextlib.AbstractContextManager[None]:
        """In this block the worker verifies the director's drafts in place of its own."""
        return proposals.replacing(self.scheduler.draft_worker, self.director)

    def new_batch(self, reqs: list[Any], **more: Any) -> Any:
        scheduler = self.scheduler
        batch = ScheduleBatch.init_new(
            reqs=reqs,
            req_to_token_pool=scheduler.req_to_token_pool,
            token_to_kv_pool_allocator=scheduler.token_to_kv_pool_allocator,
            tree_cache=scheduler.tree_cache,
            model_config=scheduler.model_config,
            spec_algorithm=scheduler.spec_algorithm,
            **more,
        )
        batch.prepare_for_extend()
        return batch

    def room(self, requests: int, depth: int, width: int, topk: int) -> int:
        """The longest prompt that each of so many requests may have."""
        scheduler, page = self.scheduler, self.scheduler.page_size
        # A wrong draft may be right by chance, and SGLang allocates for two steps ahead.
        answer = 1 + decoded_tokens(depth) + STEPS + 2 * max(width, topk * depth)
        # With a pool for the sliding layers, this is the smaller pool's. Each branch of a tree
        # takes pages of its own.
        slots = scheduler.token_to_kv_pool_allocator.available_size() // requests
        longest = min(scheduler.model_config.context_len, slots - 2 * topk * (page - 1))
        if not scheduler.chunked_prefill_size:
            longest = min(longest, self.chunk)
        return int(longest - answer)

    @DynamicGradMode()
    def run(
        self,
        prompts: Sequence[Text],
        prefill: int,
        steps: Sequence[int],
        edited: bool = False,
        script: Script | None = None,
    ) -> Outcome:
        outcome = Outcome({}, [], set())
        # Requests that only prefill need not share a pass.
        apart = not steps and sum(map(len, prompts)) > self.chunk
        for first, group in enumerate([[prompt] for prompt in prompts] if apart else [prompts]):
            with self._leaving_nothing(), self._watching_target(), self.proposing():
                reqs = [
                    self.request(f"specdial-self-check-{index}", prompt, self._params(edited))
                    for index, prompt in enumerate(group)
                ]
                self.give_adapters(reqs, first)
                self.director.cues = []
                if len(reqs) == 1:
                    self._prefill_all_but_the_last_chunk(reqs[0], prefill)
                batch = self.prefill_batch(reqs)
                for number, depth in enumerate((prefill, *steps)):
                    if number:
                        batch.prepare_for_decode()
                    if script:
                        self.director.cues = cues(script, number, [_text(req) for req in reqs])
                    self._step(batch, depth, outcome)
            outcome.texts.extend(map(_text, reqs))
        return outcome

    def _prefill_all_but_the_last_chunk(self, req: Any, depth: int) -> None:
        length = len(_text(req))
        for end in range(self.chunk, length, self.chunk):
            self.cut(req, end - self.chunk, end)
            self._launch(self.prefill_batch([req], req), depth)
            if end + self.chunk >= length:
                self.cut(req, end, length)

    def _params(self, edited: bool) -> Any:
        params = SamplingParams(
            temperature=0,
            max_new_tokens=UNREACHED,
            ignore_eos=True,
            logit_bias={"0": -1e-6} if edited else None,
        )
        params.normalize(None)
        return params

    def _launch(self, batch: Any, depth: int) -> Any:
        self.policy.depth = depth
        self.device.synchronize()  # the batch was not prepared on the scheduler's stream
        result = self.launch(batch)
        self.device.synchronize()
        return result

    def _step(self, batch: Any, depth: int, outcome: Outcome) -> None:
        reqs, before = list(batch.reqs), [_text(req) for req in batch.reqs]
        result = self._launch(batch, depth)
        for row, (req, text) in enumerate(zip(reqs, before, strict=True)):
            if len(_text(req)) == len(text):  # the first worker's verify appends them itself
                req.output_ids.extend(_new_tokens(result, row, len(reqs)))
            after = _text(req)
            self.commit(req, len(after) - 1)
            outcome.logits.update(self._accepted_rows(row, text, after))
            if len(after) > len(text) + 1:
                outcome.after_accepting.add(after)

    def _accepted_rows(self, row: int, before: Text, after: Text) -> dict[Text, Tensor]:
        last = self.last_pass
        logits, tokens, depths = last.logits[row], last.tokens[row], last.depths[row]
        found = {before: logits[0].clone()}
        nodes = list(zip(depths, tokens, strict=True))
        for depth, token in enumerate(after[len(before) : -1], start=1):
            if nodes.count((depth, token)) == 1:  # two branches of a tree can share a token
                found[after[: len(before) + depth]] = logits[nodes.index((depth, token))].clone()
        return found

    @contextlib.contextmanager
    def _watching_target(self) -> Iterator[None]:
        stock = self.target.forward

        def forward(batch: Any, *args: Any, **kwargs: Any) -> Any:
            count = batch.batch_size  # read first, since DP attention pads the batch
            tokens = depths = [[0]] * count
            nodes = [1] * count
            if batch.forward_mode.is_target_verify():
                nodes = _nodes(batch, count)
                tokens = [each.tolist() for each in _by_request(batch.input_ids, nodes)]
                depths = [(each - each[0]).tolist() for each in _by_request(batch.positions, nodes)]
            result = stock(batch, *args, **kwargs)
            rows = _whole_logits(result.logits_output)[: sum(nodes)]
            copied = rows.to("cpu", torch.float32, copy=True)  # sampling edits them in place
            self.last_pass = Pass(_by_request(copied, nodes), tokens, depths)
            _keep_to_the_script(result.logits_output, depths, self.director.cues)
            return result

        with swapped(self.target, forward=forward):
            yield

    @contextlib.contextmanager
    def _leaving_nothing(self) -> Iterator[None]:
        scheduler = self.scheduler
        counts = {name: getattr(scheduler, name) for name in COUNTS if hasattr(scheduler, name)}
        try:
            with swapped(scheduler, **counts):
                yield
        finally:
            scheduler.req_to_token_pool.clear()
            scheduler.token_to_kv_pool_allocator.clear()
            scheduler.draft_worker.clear_cache_pool()
            self.driver.forget()


def _keep_to_the_script(output: Any, depths: list[list[int]], parts: list[Cue]) -> None:
    """Made-up text has many near ties, and one would end the comparison of its request."""
    logits, layout = output.next_token_logits, getattr(output, "next_token_logits_layout", None)
    if not parts or (layout is not None and layout.vocab is None):
        return
    start = 0 if layout is None else layout.vocab.start
    rows = [(cue, depth) for cue, nodes in zip(parts, depths, strict=True) for depth in nodes]
    for row, (cue, depth) in enumerate(rows):
        if depth < len(cue.upcoming) and 0 <= cue.upcoming[depth] - start < logits.shape[1]:
            logits[row, cue.upcoming[depth] - start] = WINNING


def _nodes(batch: Any, count: int) -> list[int]:
    """How many tokens each request verifies. They differ only in a ragged verify."""
    layout = getattr(batch.spec_info, "ragged_verify_layout", None)
    if layout is None:
        return [len(batch.input_ids) // count] * count
    return list(layout.verify_lens[:count].tolist())


def _by_request(rows: Tensor, nodes: list[int]) -> Sequence[Tensor]:
    return rows[: sum(nodes)].split(nodes)


def _text(req: Any) -> Text:
    return (*req.origin_input_ids, *req.output_ids)


def _new_tokens(result: Any, row: int, requests: int) -> list[int]:
    count = 1 if result.accept_lens is None else int(result.accept_lens[row])
    return list(result.next_token_ids.view(requests, -1)[row, :count].tolist())


def _whole_logits(output: Any) -> Tensor:
    """1.0.1 can leave a verify's logits split between ranks."""
    if hasattr(output, "materialize_logits"):
        return torch.as_tensor(copy.copy(output).materialize_logits())
    return torch.as_tensor(output.next_token_logits)
