"""Attaches the switch to one scheduler."""

import logging
from typing import Any

from sglang.srt.managers.io_struct import SetInternalStateReq, SetInternalStateReqOutput
from sglang.srt.managers.scheduler_dp_attn_mixin import MLPSyncBatchInfo

from specdial.control.settings import FIELDS, THRESHOLD, Settings, SettingsError, flag
from specdial.errors import SpecdialError
from specdial.releases.two_workers import plain
from specdial.releases.two_workers.steps import WORKERS, is_prefill
from specdial.runtime import load
from specdial.runtime.sampling import SamplingGuard
from specdial.runtime.switch import Load, Switch
from specdial.wrapping import swapped, wrap

logger = logging.getLogger("specdial")


class Attachment:
    def __init__(self, release: str, scheduler: Any) -> None:
        self.scheduler, args = scheduler, scheduler.server_args
        settings = Settings.parse(vars(args))
        self.plain_sizes = plain.divide_graph_sizes(args, settings.graph_ceiling)
        if not args.disable_cuda_graph:
            plain.reserve_memory(self.plain_sizes)
        ceiling = None if args.disable_cuda_graph else settings.graph_ceiling
        self.switch = Switch(settings, ceiling, {"release": release})
        self.agreed: Load | None = None

    def attach(self) -> None:
        scheduler, args = self.scheduler, self.scheduler.server_args
        worker = type(scheduler.draft_worker).__name__
        if worker not in WORKERS:
            raise SpecdialError(
                f"specdial cannot switch SGLang's {worker}, only {', '.join(WORKERS)}. "
                f"Remove {flag(THRESHOLD)}."
            )
        target = plain.PlainTarget(scheduler.tp_worker, self.plain_sizes)
        self.steps = WORKERS[worker](scheduler, target, self.switch.counters)
        self.draft = self.steps.draft
        seeded = ("sampling_seed",) if args.enable_deterministic_inference else ()
        self.guard = SamplingGuard((*self.steps.unverifiable, *seeded))

        wrap(scheduler, "run_batch", self._run_batch)
        wrap(scheduler, "get_internal_state", self._report)
        wrap(scheduler, "set_internal_state", self._update)
        if args.enable_dp_attention:
            wrap(scheduler, "prepare_mlp_sync_batch", self._measure)
            wrap(MLPSyncBatchInfo, "all_gather", self._agree)

        why_no_fill = self.draft.why_no_fill
        upkeep = f"kept warm by its own extend, because {why_no_fill}" if why_no_fill else "filled"
        self.switch.facts.update(
            worker=worker,
            draft_upkeep="extend" if why_no_fill else "fill",
            draft_upkeep_reason=why_no_fill,
        )
        if scheduler.tp_rank == 0:
            logger.info(
                "specdial: attached to %s, which SGLang picked because %s; threshold %d, "
                "resume threshold %d; while off, the draft's KV is %s.",
                worker,
                self.steps.why,
                self.switch.policy.threshold,
                self.switch.policy.resume,
                upkeep,
            )

    def _load(self, batch: Any) -> Load:
        return load.local_load(batch, self.scheduler.running_batch.reqs, self.guard)

    def _measure(self, stock: Any, batch: Any) -> Any:
        self.agreed = self._load(batch)
        return stock(batch)

    def _agree(self, stock: Any, info: Any, **kwargs: Any) -> None:
        assert self.agreed is not None
        with swapped(
            info, num_tokens_for_logprob=load.pack(info.num_tokens_for_logprob, self.agreed)
        ):
            stock(info, **kwargs)
        info.global_num_tokens_for_logprob, self.agreed = load.unpack(
            info.global_num_tokens_for_logprob
        )

    def _run_batch(self, stock: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
        if not batch.forward_mode.is_prebuilt():
            now = self.agreed or self._load(batch)
            if not is_prefill(batch):
                speculate = self.switch.decode(now)
            else:
                # A PD peer may speculate at once on what it is sent, so it needs a proposal.
                alone = self.scheduler.server_args.disaggregation_mode == "null"
                speculate = self.switch.prefill(now) or not alone
            self.steps.begin(batch, speculate)
        return stock(batch, *args, **kwargs)

    def _report(self, stock: Any, request: Any) -> Any:
        reply = stock(request)
        # A copy, since SGLang hands out the dictionary of its ServerArgs itself.
        reply.internal_state = {**reply.internal_state, "specdial": self.switch.status()}
        return reply

    def _update(self, stock: Any, request: Any) -> Any:
        ours = {key: value for key, value in request.server_args.items() if key in FIELDS}
        if not ours:
            return stock(request)
        try:
            if others := request.server_args.keys() - ours.keys():
                # SGLang reports success even for keys that it rejects, so half could be applied.
                raise SettingsError(f"Set {', '.join(sorted(others))} in a request of its own.")
            self.switch.update(ours)
        except SettingsError as error:
            return SetInternalStateReqOutput(False, {"specdial_refusal": str(error)})
        vars(self.scheduler.server_args).update(self.switch.settings.values())
        return stock(SetInternalStateReq({}))
