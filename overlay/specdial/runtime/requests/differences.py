"""What a speculating server does unlike a plain one, at every load. docs/support.md explains it."""

from typing import Any

from specdial.catalog import methods
from specdial.catalog.supported import RELEASES


def reserved_tokens(args: Any) -> int:
    """Of the context, for one step's drafts. `args` are the server's, resolved."""
    method = methods.find(args.speculative_algorithm)
    if method is None or not method.shortens_context:
        return 0
    drafted = args.speculative_eagle_topk * args.speculative_num_steps
    return int(max(drafted, args.speculative_num_draft_tokens))


def differences(release: str, args: Any, switches: bool = False) -> list[str]:
    """`switches` says whether the server has our flags."""
    if getattr(args, "speculative_lookup", None) == "on" and args.speculative_algorithm == "NGRAM":
        return ["--enable-mixed-chunk is ignored"]  # It has no draft.
    found, since, reserved = [], RELEASES[release].since, reserved_tokens(args)
    if reserved and not switches:
        found.append(f"a request's prompt and answer have {reserved} tokens less of the context")
    if reserved:
        cached = "partly cached" if switches and since("1.0.1") else "cached"
        found.append(f"one more token of a {cached} prompt is computed again")
    if switches and since("0.5.12"):
        found.append("scoring several positions in one pass is rejected")
    if since("0.5.19"):  # earlier releases have neither
        method = methods.find(args.speculative_algorithm)
        masks = method is not None and method.drafts_a_block
        rejected = "beam search is" if masks else "beam search and return_sampling_mask are"
        found.append(f"{rejected} rejected")
    if since("0.5.19") and not since("1.0.1"):
        found.append("under ignore_eos an answer ends with its grammar, not one token later")
    if since("1.0.1"):
        found.append("input_embeds is rejected")
        if reserved:
            found.append("bidir_prefix_len is rejected")
    return found
