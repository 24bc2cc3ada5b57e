"""Reports the memory that is set aside for our graphs, and what they took."""

import logging

from specdial.control.settings import MAX_BATCH, flag
from specdial.errors import SpecdialError
from specdial.releases.common.forecast import GraphCost
from specdial.runtime.base import DepthStates
from specdial.runtime.graphs import footprint
from specdial.runtime.graphs.backend_memory import MIB
from specdial.runtime.graphs.capture import Capture

logger = logging.getLogger("specdial")


def announce(cost: GraphCost, memory_saver: bool) -> None:
    logger.info(
        "specdial: %d MiB are reserved for the graphs of other depths and for more requests. The "
        "KV cache has %d tokens less than without specdial, and keeps %.1f%%.",
        cost.memory.total // MIB,
        cost.kv_tokens,
        100 * (cost.kv_share or 0),
    )
    if memory_saver:
        logger.info(
            "specdial: up to %d MiB of them stay on the device when its memory is released.",
            max(cost.memory.tensors, 0) // MIB,
        )


def announce_cap(requests: int) -> None:
    logger.warning(
        "specdial: max_running_requests is lowered to %d, since there is no memory to spare for "
        "more. Set --max-running-requests to choose another.",
        requests,
    )


def require_room(left_for_kv: float, reserved: int) -> None:
    if left_for_kv <= 0:
        raise SpecdialError(
            f"The graphs of other depths need {reserved // MIB} MiB, which leaves nothing for the "
            f"KV cache. Lower {flag(MAX_BATCH)}, --max-running-requests or --context-length, or "
            "raise --mem-fraction-static."
        )


def measure(depths: DepthStates) -> int:
    """The bytes of the attention backends of each depth below the full one."""
    ours = [each for variant in depths.built for each in variant.values("attn_backend")]
    stock = [
        backend
        for owner in depths.stock_owners
        for name, backend in vars(owner).items()
        if name.endswith("attn_backend")
    ]
    return footprint.added_bytes(ours, stock, depths.target.device)


def report(cost: GraphCost, capture: Capture, depths: DepthStates) -> None:
    memory = cost.memory
    if capture.plan.limits:
        reaches = (
            f"{sizes[-1]} at depth {depth}"
            for depth, sizes in capture.plan.of_target.items()
            if depth and depth not in capture.dropped
        )
        logger.info("specdial: auto has graphs for batches up to %s.", ", ".join(reaches))
    logger.info(
        "specdial: graph memory: the other depths' attention buffers take %.2f MiB, of %.2f MiB "
        "reserved.",
        measure(depths) / MIB,
        memory.buffers / MIB,
    )
    if capture.device != "cpu":
        logger.info(
            "specdial: graph memory: their capture took %d MiB of the device, of %d MiB reserved.",
            capture.taken // MIB,
            sum(memory.by_depth.values()) // MIB,
        )
