"""Runs the self-check on one scheduler, and drops what fails it."""

import logging
import time
from dataclasses import dataclass

from sglang.srt.environ import envs

from specdial.control.modes import depth_of
from specdial.control.switch import Switch
from specdial.releases.common import dispatch, launch
from specdial.releases.common.budget import GraphBudget
from specdial.releases.common.rehearsal import BaseRehearsal
from specdial.runtime.base import Driver, Group, Scheduler
from specdial.runtime.selfcheck import long_prompt
from specdial.runtime.selfcheck.comparison import (
    PARTIAL,
    PASSED,
    PROMPT_LENGTHS,
    SKIPPED,
    CannotCheck,
    Proof,
    SelfCheck,
)
from specdial.runtime.upkeep.coverage import is_sparse

logger = logging.getLogger("specdial")

DECODE_SERVERS_TOKENS = 2048  # SGLang leaves a PD decode server room for a pass of this many
SMALLEST_DISPATCH = 128  # tokens, taken for a buffer of experts whose size is not known


@dataclass
class Checker:
    scheduler: Scheduler
    budget: GraphBudget
    switch: Switch
    driver: Driver
    group: Group
    rehearsal: type[BaseRehearsal]

    def verdict(self) -> str:
        if self.budget.preview.args.speculative_skip_self_check:
            return SKIPPED
        if self.scheduler.server_args.disaggregation_mode == "prefill":  # it never decodes
            return SKIPPED
        started, logs = time.perf_counter(), self.switch.logs
        try:
            proof = self._prove()
        except CannotCheck as reason:
            # Stock SGLang would start, so this must too.
            logger.warning("specdial: the self-check was skipped, since %s.", reason)
            self._fall_back()
            return SKIPPED
        findings = [*proof.dropped, *(f"did not check {what}" for what in proof.unchecked)]
        if logs:
            for what in findings:
                logger.warning("specdial: the self-check %s.", what)
            outcome = "ended" if findings else PASSED
            logger.info(
                "specdial: the self-check %s in %.2f s.", outcome, time.perf_counter() - started
            )
        said = "; ".join(findings)
        return said if proof.dropped else f"{PARTIAL}: {said}" if said else PASSED

    def _fall_back(self) -> None:
        """Without a proof, the paths that differ most between models give way to SGLang's."""
        driver = self.driver

        def no_run() -> None:
            raise CannotCheck("the self-check could not run")

        if dropped := driver.check_upkeep(no_run):
            logger.warning("specdial: %s.", dropped)
        hybrid = hasattr(self.scheduler.req_to_token_pool, "get_mamba_indices")
        if (hybrid or is_sparse(self.budget.preview.target)) and driver.replace_off_step():
            logger.warning("specdial: to be safe, SGLang's slower verify pass runs while off.")

    def _prove(self) -> Proof:
        if envs.SGLANG_SIMULATE_ACC_LEN.get() > 0:
            raise CannotCheck("SGLANG_SIMULATE_ACC_LEN makes verify accept wrong tokens")
        scheduler, switch, driver = self.scheduler, self.switch, self.driver
        full, args = switch.full_depth, self.budget.preview.args
        deepest = max(map(depth_of, switch.modes))
        shape = deepest, self.budget.widest, args.speculative_eagle_topk or 1
        unsound: list[int] = []
        with switch.rehearsing() as policy:
            rehearsal = self.rehearsal(scheduler, driver, policy, self._prefill_tokens())
            counts = range(1, min(len(PROMPT_LENGTHS), scheduler.max_running_requests) + 1)
            fitting = [n for n in counts if rehearsal.room(n, *shape) >= max(PROMPT_LENGTHS)]
            if not (requests := max(fitting, default=0)):
                raise CannotCheck("its requests do not fit in the context or the KV pool")

            def check(*lengths: int) -> SelfCheck:
                config = scheduler.model_config
                return SelfCheck(rehearsal, full, lengths, config, self.group, deepest)

            length, unchecked = _long_prompt(rehearsal, rehearsal.room(1, *shape))
            proof = Proof(check(*PROMPT_LENGTHS[:requests]), check(length) if length else None)
            proof.unchecked += [*unchecked, *rehearsal.unchecked]
            reaches = {
                mode: int(min(requests, self.budget.plan.reach(depth_of(mode))))
                for mode in set(switch.modes) - {full}
            }
            prompts, steps = proof.short.unused_prompts(), (0, 0, 0, full)
            if fill := driver.check_upkeep(lambda: rehearsal.run(prompts, 0, steps)):
                proof.dropped.append(fill)
            if kernel := driver.check_lookup():
                proof.dropped.append(kernel)
            proof.run(reaches, driver.edited_apart, driver.replace_off_step, unsound.append)
        for depth in unsound:
            switch.drop(depth)
        return proof

    def _prefill_tokens(self) -> int:
        """The most that one pass may prefill. A PD decode server's buffers hold no chunk."""
        scheduler, args = self.scheduler, self.budget.preview.args
        limits = [scheduler.chunked_prefill_size or scheduler.max_prefill_tokens]
        if args.disaggregation_mode == "decode":
            limits.append(DECODE_SERVERS_TOKENS // launch.attention_ranks(args))
            if room := dispatch.room(args):
                limits.append(room.tokens or SMALLEST_DISPATCH)
        return int(min(limits))


def _long_prompt(rehearsal: BaseRehearsal, room: int) -> tuple[int, list[str]]:
    """Its length, or 0 for none, and what it leaves unchecked."""
    config, page = rehearsal.scheduler.model_config, rehearsal.scheduler.page_size
    window = rehearsal.target.sliding_window_size
    edges = long_prompt.edges(window, config.hf_text_config, page, config.context_len)
    length = long_prompt.length(edges, page, room)
    why = "the context, the KV pool or a prefill"
    if room > long_prompt.LONGEST:
        why = f"the {long_prompt.LONGEST} tokens that it takes the time for"
    missed = (edge.name for edge in edges if edge.tokens >= length)
    unchecked = [f"{name}, since such a prompt does not fit in {why}" for name in missed]
    if is_sparse(config) and not long_prompt.indexed_tokens(config.hf_text_config):
        unchecked.append("the indexer's keys, since its config has no top-k that specdial knows")
    return length, unchecked
