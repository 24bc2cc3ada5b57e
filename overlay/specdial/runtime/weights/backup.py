"""Keeps the draft's weights while a trainer has the server's memory released.

A trainer then sends only the target's. So the launch turns on SGLang's backup of the draft, which
the memory saver copies to the host and back.
"""

import copy
from typing import Any

from specdial.catalog import features
from specdial.wrapping import wrap


def flags(args: Any) -> dict[str, Any]:
    """What a launch must add. One that takes no updates needs a backup of all weights anyway."""
    if args.enable_memory_saver and features.WEIGHT_UPDATES not in features.lacking:
        return {"enable_draft_weights_cpu_backup": True}
    return {}


def give_own_pool() -> None:
    """Before any weights load. The saver backs up whole blocks, and until 0.0.10 all its regions
    share one pool of them. The draft's small tensors would fill the target's blocks, and be lost.
    """
    from torch_memory_saver import torch_memory_saver as saver

    # A saver makes its pool on first use. Either one pauses and resumes the memory of both.
    for_backups = copy.copy(saver)

    def region(stock: Any, tag: str, enable_cpu_backup: bool = False) -> Any:
        enter = for_backups.region if enable_cpu_backup else stock
        return enter(tag=tag, enable_cpu_backup=enable_cpu_backup)

    wrap(saver, "region", region)
