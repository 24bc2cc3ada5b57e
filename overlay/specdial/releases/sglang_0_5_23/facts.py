"""What both the launcher and a scheduler read from a server's arguments and its target."""

from typing import Any

from specdial.control.settings import STOCK_MAX_BATCH

PLAIN_SERVER = "plain server"  # declares the most that its cap can be, for lookup alone


def has_plain_cap(server_args: Any) -> bool:
    """Whether the server takes a plain one's cap, which follows from the size of its KV cache."""
    return any(source == PLAIN_SERVER for source, _ in server_args._resolved_overrides)


def stock_cap(server_args: Any) -> int:
    """The operator's, or the one that SGLang chose for this model, or its default."""
    caps = [server_args.max_running_requests or STOCK_MAX_BATCH]
    for source, fields in server_args._resolved_overrides:
        if source != "specdial" and "max_running_requests" in fields:
            caps.append(fields["max_running_requests"])
    return int(caps[-1])


def compresses(target: Any) -> bool:
    return bool(getattr(target.hf_text_config, "compress_ratios", None))
