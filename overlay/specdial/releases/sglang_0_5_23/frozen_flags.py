"""SGLang skips EAGLE's checks of the arguments for Gemma 4's assistant, and fails once loaded."""

from collections.abc import Iterator
from typing import Any

from specdial.control.settings import flag
from specdial.errors import SpecdialError, refuse
from specdial.runtime.upkeep.coverage import attention_ranks

SHAPE = ("speculative_num_steps", "speculative_eagle_topk", "speculative_num_draft_tokens")


def check_assistant(args: Any) -> None:
    """`args` are the server's, resolved."""
    refuse(_faults(args))


def _faults(args: Any) -> Iterator[SpecdialError]:
    if missing := [flag(field) for field in SHAPE if getattr(args, field) is None]:
        yield SpecdialError(
            f"SGLang has no default for {', '.join(missing)} with Gemma's MTP. For a chain of 3, "
            "pass --speculative-num-steps 3 --speculative-eagle-topk 1 "
            "--speculative-num-draft-tokens 4."
        )
    steps, topk, tokens = (getattr(args, field) for field in SHAPE)
    if not missing and topk == 1 and tokens != steps + 1:
        yield SpecdialError(
            f"A chain of {steps} steps verifies {steps + 1} tokens, and SGLang does not correct "
            f"that for Gemma's MTP. Pass --speculative-num-draft-tokens {steps + 1}."
        )
    if attention_ranks(args) > 1:
        yield SpecdialError(
            "SGLang cannot run Gemma's MTP under DP attention. Remove --attn-dp-size or "
            "--enable-dp-attention; --tp-size alone works."
        )
    if args.speculative_use_rejection_sampling:
        yield SpecdialError(
            "Gemma's MTP keeps no probabilities for its drafts, so the first sampled request would "
            "end the server. Remove --speculative-use-rejection-sampling."
        )
