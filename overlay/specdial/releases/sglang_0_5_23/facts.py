"""What both the launcher and a scheduler read from a server's arguments and its target."""

from typing import Any

from specdial.control.settings import STOCK_MAX_BATCH


def stock_cap(server_args: Any) -> int:
    """The operator's, or the one that SGLang chose for this model, or its default."""
    caps = [server_args.max_running_requests or STOCK_MAX_BATCH]
    for source, fields in server_args._resolved_overrides:
        if source != "specdial" and "max_running_requests" in fields:
            caps.append(fields["max_running_requests"])
    return int(caps[-1])


def compresses(target: Any) -> bool:
    return bool(getattr(target.hf_text_config, "compress_ratios", None))
