"""What LoRA allocates for the target's graphs, from a server's arguments and the target's config.

Whether adapters reach the experts is known only once they load, so they are taken to.
"""

from typing import Any

from sglang.srt.environ import envs

from specdial.runtime.graphs.memory import NO_LORA, Lora
from specdial.runtime.upkeep.coverage import attention_ranks

EXPERT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
SEGMENT_BYTES = 32  # of a token, in the tensors that say which adapter it takes
SMALL_TENSORS = 16 << 10  # bytes of a depth's other ones, each of which the device rounds up
MOST_ROUTED = 16  # experts for a token
EXPERT_PADDING = 68  # numbers for each adapter and expert: a block of rows, and its counts
ASSUMED_RANK = 64  # where the adapters' own decide
MOST_SPLITS = 16  # float32 parts of a product, in the backend triton_v2


def of(args: Any, target: Any) -> Lora:
    if not getattr(args, "enable_lora", None):
        return NO_LORA
    config = target.hf_text_config
    slots = getattr(args, "max_device_loras", None) or args.max_loras_per_batch  # before 1.0.1
    counts = (getattr(config, key, None) for key in EXPERT_KEYS)
    experts = next((count for count in counts if isinstance(count, int)), 0)
    if args.lora_backend != "triton_v2":
        routing = 2 * 4 * slots * MOST_ROUTED if experts else 0
        return Lora(
            depth_bytes=SMALL_TENSORS + 4 * slots * (EXPERT_PADDING * (experts + 1)),
            token_bytes=(SEGMENT_BYTES + routing) * attention_ranks(args),
        )
    columns = 3 * (args.max_lora_rank or ASSUMED_RANK)  # Q, K and V share one product.
    outputs = max(2 * (getattr(config, "intermediate_size", None) or 0), 3 * config.hidden_size)
    scratch = columns * (2 * slots + 4 * MOST_SPLITS) + 2 * outputs // args.tp_size
    # Before 1.0.1 the base model always has graphs of its own.
    twice = getattr(envs, "SGLANG_ENABLE_LORA_DUAL_GRAPH", None)
    slab = _slab_bytes(args, config, experts) if args.moe_runner_backend.startswith("lora") else 0
    return Lora(
        depth_bytes=SMALL_TENSORS,
        token_bytes=SEGMENT_BYTES + scratch,
        slab_bytes=slab,
        graphs=2 if twice is None or twice.get() else 1,
    )


def _slab_bytes(args: Any, config: Any, experts: int) -> int:
    """Each expert has a row for every token, and each routed pair one more for its adapter."""
    inner = getattr(config, "moe_intermediate_size", None) or config.intermediate_size
    row = 2 * (config.hidden_size + 3 * inner * args.ep_size // args.tp_size)
    return int((experts // args.ep_size + MOST_ROUTED) * row)
