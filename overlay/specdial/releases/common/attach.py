"""Attaches the switch to one scheduler. An adapter supplies the steps themselves."""

import logging
from abc import ABC, abstractmethod
from typing import Any

from specdial.control.settings import FIELDS, THRESHOLD, Settings, SettingsError, flag
from specdial.errors import SpecdialError
from specdial.runtime import load
from specdial.runtime.hidden import FinalStates
from specdial.runtime.sampling import SamplingGuard
from specdial.runtime.switch import HIDDEN_STATES, Counters, Load, Switch
from specdial.wrapping import swapped, wrap

logger = logging.getLogger("specdial")


def is_prefill(batch: Any) -> bool:
    return bool(batch.forward_mode.is_extend() or batch.is_extend_in_batch)


def count_passes(counters: Counters, owner: Any, method: str, passes: int) -> None:
    """Counts at the runners, since a graph's replay runs no Python of the model."""

    def counted(stock: Any, *args: Any, **kwargs: Any) -> Any:
        counters.draft_forwards += passes
        return stock(*args, **kwargs)

    if owner is not None:
        wrap(owner, method, counted)


def require_known(name: str, known: Any) -> str:
    if name not in known:
        raise SpecdialError(
            f"specdial cannot switch SGLang's {name}, only {', '.join(known)}. "
            f"Remove {flag(THRESHOLD)}."
        )
    return name


class BaseAttachment(ABC):
    """Made before the scheduler's workers exist. `attach` is called once they do."""

    draft: Any  # has `why_no_fill`
    steps: Any  # has `begin(batch, speculate)`, `without_graphs()` and `unverifiable`
    why: str  # SGLang picked this worker

    def __init__(self, release: str, scheduler: Any, settings: Settings, graphs: bool) -> None:
        self.scheduler = scheduler
        ceiling = settings.graph_ceiling if graphs else None
        self.switch = Switch(settings, ceiling, {"release": release})
        self.agreed: Load | None = None
        # A PD peer may speculate at once on what it is sent, so it needs a proposal.
        self.always_drafts_prefill = scheduler.server_args.disaggregation_mode != "null"

    @abstractmethod
    def attach_steps(self) -> None:
        """Sets `steps`, `draft` and `why`. Under DP attention it also calls `share_load`."""

    @abstractmethod
    def answer_update(self, refusal: str | None) -> Any:
        """The reply to a live change, which has been made unless it was refused."""

    def attach(self) -> None:
        scheduler = self.scheduler
        self.attach_steps()
        self.guard = SamplingGuard((*self.steps.unverifiable, "return_hidden_states"))
        args = scheduler.server_args
        if args.enable_return_hidden_states or getattr(args, "return_hidden_states_mode", None):
            self.final_states = FinalStates(scheduler.tp_worker.model_runner.model)
            wrap(scheduler.draft_worker, "forward_batch_generation", self._with_final_states)
        wrap(scheduler, "run_batch", self._run_batch)
        wrap(scheduler, "get_internal_state", self._report)
        wrap(scheduler, "set_internal_state", self._update)

        worker, why_no_fill = type(scheduler.draft_worker).__name__, self.draft.why_no_fill
        self.switch.facts.update(
            worker=worker,
            draft_upkeep="extend" if why_no_fill else "fill",
            draft_upkeep_reason=why_no_fill,
        )
        if self.draft.group.rank_in_group == 0:
            logger.info(
                "specdial: attached to %s, which SGLang picked because %s; threshold %d, "
                "resume threshold %d; while off, the draft's KV is %s.",
                worker,
                self.why,
                self.switch.policy.threshold,
                self.switch.policy.resume,
                f"kept warm by its own extend, because {why_no_fill}" if why_no_fill else "filled",
            )

    def share_load(self, synchroniser: Any, info_class: Any) -> None:
        """Adds each rank's load to the counts that DP attention gathers before every step."""

        def measure(stock: Any, *args: Any) -> Any:
            self.agreed = self._load(args[-1])
            return stock(*args)

        def gather(stock: Any, info: Any, *args: Any, **kwargs: Any) -> None:
            assert self.agreed is not None
            packed = load.pack(info.num_tokens_for_logprob, self.agreed)
            with swapped(info, num_tokens_for_logprob=packed):
                stock(info, *args, **kwargs)
            gathered = info.global_num_tokens_for_logprob
            info.global_num_tokens_for_logprob, self.agreed = load.unpack(gathered)

        wrap(synchroniser, "prepare_mlp_sync_batch", measure)
        wrap(info_class, "all_gather", gather)

    def _load(self, batch: Any) -> Load:
        return load.local_load(batch, self.scheduler.running_batch.reqs, self.guard)

    def _run_batch(self, stock: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
        if not batch.forward_mode.is_prebuilt():
            now = self.agreed or self._load(batch)
            if is_prefill(batch):
                speculate = self.switch.prefill(now) or self.always_drafts_prefill
            else:
                speculate = self.switch.decode(now)
            self.step_wants_states = now.unverifiable == HIDDEN_STATES
            self.steps.begin(batch, speculate)
        return stock(batch, *args, **kwargs)

    def _with_final_states(self, stock: Any, batch: Any, **kwargs: Any) -> Any:
        if not self.step_wants_states:
            return stock(batch, **kwargs)
        self.final_states.wanted = True
        with self.steps.without_graphs():
            result = stock(batch, **kwargs)
        self.final_states.substitute(result)
        return result

    def _report(self, stock: Any, request: Any) -> Any:
        reply = stock(request)
        # A copy, since SGLang may hand out the dictionary of its ServerArgs itself.
        ours = {**self.switch.settings.values(), "specdial": self.switch.status()}
        reply.internal_state = {**reply.internal_state, **ours}
        return reply

    def _update(self, stock: Any, request: Any) -> Any:
        ours = {key: value for key, value in request.server_args.items() if key in FIELDS}
        if not ours:
            return stock(request)
        try:
            if others := request.server_args.keys() - ours.keys():
                # SGLang may report success for keys that it rejects, so half could be applied.
                raise SettingsError(f"Set {', '.join(sorted(others))} in a request of its own.")
            self.switch.update(ours)
        except SettingsError as error:
            return self.answer_update(str(error))
        return self.answer_update(None)
