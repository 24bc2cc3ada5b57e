"""LoRA at several depths.

The target's graphs find each token's adapter in tensors that SGLang's LoRA backend holds, for one
width. Each new graph runner replaces them, so a depth keeps its own in its variant.
"""

from typing import Any

from specdial.runtime.base import ModelRunner
from specdial.runtime.graphs.capture import Capture
from specdial.wrapping import replace, swapped, wrap


def owners(target: ModelRunner) -> tuple[Any, ...]:
    """The objects on which a new graph runner leaves those tensors."""
    manager = target.lora_manager
    return () if manager is None else (manager, manager.lora_backend)


def size_for_depths(args: Any, capture: Capture) -> None:
    """Before the first capture. SGLang sizes the experts' buffers for a single graph runner."""
    from sglang.srt.lora.backend.base_backend import BaseLoRABackend
    from sglang.srt.lora.lora_manager import LoRAManager

    def reserve(stock: Any, manager: Any, *, is_prefill: bool, **tokens: int) -> None:
        """All graphs share one slab. If it grew, the earlier ones would keep the old one too."""
        plan = capture.plan
        most = max(max(s, default=0) * plan.widths[depth] for depth, s in plan.of_target.items())
        tokens["decode_max_tokens" if is_prefill else "max_tokens"] = most
        stock(manager, is_prefill=is_prefill, **tokens)

    replace(BaseLoRABackend, resize_cuda_graph_moe_buffers=_new_buffers)
    if args.moe_runner_backend.startswith("lora"):
        wrap(LoRAManager, "_reserve_moe_stage_slab", reserve)


def _new_buffers(backend: Any, tokens: int) -> bool:
    """SGLang would free the buffers that earlier graphs read, and never give larger ones."""
    if backend._moe_cg_buffer_init_args is not None:
        backend.init_cuda_graph_moe_buffers(tokens, *backend._moe_cg_buffer_init_args)
    return False


def route_eager_steps_alike() -> None:
    """Under DP attention SGLang prepares a rank's adapters for a graph if its own batch fits one.

    A busier rank may have outgrown this depth's graphs, and the two would make different gathers.
    """
    from sglang.srt.model_executor import model_runner

    def prepare(stock: Any, runner: ModelRunner, batch: Any) -> None:
        with swapped(batch, can_run_decode_cuda_graph=False):
            stock(runner, batch)

    wrap(model_runner.ModelRunner, "_prepare_eager_forward_batch", prepare)


def for_self_check(manager: Any) -> list[str | None]:
    """The ids that its requests take in turn, as far as a batch holds them. None is the base model.

    Neighbours differ, so a row that gets another request's adapter moves the logits.
    """
    loaded = list(manager.lora_refs)
    chosen: list[str | None] = []
    for each in (*loaded[:1], None, *loaded[1:2]):
        if manager.validate_lora_batch({*chosen, each}):
            chosen.append(each)
    return chosen
