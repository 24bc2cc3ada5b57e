"""Finds the requests that a verify would not treat as plain decoding does."""

from collections.abc import Callable, Iterable
from typing import Any

from specdial.control.load import BEAMS, OPT_OUT, UNVERIFIABLE

OWN_SEED = "its own sampling_seed"  # where only the requests that give a seed have one
SAMPLING_MASK = "return_sampling_mask"
SPECULATE = "speculate"  # the key in a request's custom_params


def _penalised(params: Any) -> bool:
    return bool(
        params.frequency_penalty or params.presence_penalty or params.repetition_penalty != 1
    )


def _sampled(params: Any) -> bool:
    return bool(params.top_k > 1)  # SGLang turns temperature 0 into top-k 1


def _seeded(params: Any) -> bool:
    return params.sampling_seed is not None and _sampled(params)


def _opts_out(params: Any) -> bool:
    """SGLang's Rust server does not check the value, so text may get here."""
    custom = params.custom_params
    return isinstance(custom, dict) and custom.get(SPECULATE) in (False, "false")


_USES: dict[str, Callable[[Any], Any]] = {
    "min_p": lambda req: req.sampling_params.min_p > 0 and _sampled(req.sampling_params),
    "penalties": lambda req: _penalised(req.sampling_params),
    "min_new_tokens": lambda req: 0 < req.sampling_params.min_new_tokens >= len(req.output_ids),
    "sampling_seed": lambda req: _sampled(req.sampling_params),
    OWN_SEED: lambda req: _seeded(req.sampling_params),
    "custom_logit_processor": lambda req: req.custom_logit_processor,
    "return_logprob": lambda req: req.return_logprob,
    "a grammar with ignore_eos": lambda req: req.grammar and req.sampling_params.ignore_eos,
    SAMPLING_MASK: lambda req: req.return_sampling_mask,
    OPT_OUT: lambda req: _opts_out(req.sampling_params),
    BEAMS: lambda req: req.beam_group,
    "return_hidden_states": lambda req: req.return_hidden_states,
}


class SamplingGuard:
    """No feature appears later in a request's life, so a request without any is read once."""

    def __init__(self, features: Iterable[str], declined: Iterable[str] = ()) -> None:
        """With one of `features` a whole batch runs off, and with one of `declined` a request."""
        codes = {UNVERIFIABLE.index(name) + 1: _USES[name] for name in features}
        self.checks = sorted(codes.items(), reverse=True)
        self.declines = [_USES[name] for name in declined]
        self.clean: list[Any] = []
        self.all_drafting: list[Any] = []

    def unverifiable(self, reqs: list[Any]) -> int:
        """A value for `Load.unverifiable`: the largest of any request's."""
        if reqs == self.clean:  # compares addresses, and reads no request
            return 0
        code = max(
            (self._code(req) for req in reqs if not hasattr(req, "specdial_clean")), default=0
        )
        self.clean = [] if code else list(reqs)
        return code

    def declining(self, reqs: list[Any]) -> tuple[int, ...]:
        """The rows that accept no drafts."""
        if reqs == self.all_drafting:
            return ()
        rows = tuple(
            row
            for row, req in enumerate(reqs)
            if not hasattr(req, "specdial_drafts") and self._declines(req)
        )
        self.all_drafting = [] if rows else list(reqs)
        return rows

    def _code(self, req: Any) -> int:
        for code, uses in self.checks:
            if uses(req):
                return code
        req.specdial_clean = True
        return 0

    def _declines(self, req: Any) -> bool:
        for uses in self.declines:
            if uses(req):
                return True
        req.specdial_drafts = True
        return False
