"""The CPU back end's wiring that every release needs."""

import contextlib
import importlib.util
import os
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from specdial.cpu import platform
from specdial.releases.common import cpu_backends
from specdial.wrapping import on_import, replace, wrap

NO_FLAGS = SimpleNamespace(
    attention_backend=None,
    prefill_attention_backend=None,
    decode_attention_backend=None,
    speculative_draft_attention_backend=None,
)
CPU_BACKENDS = {"intel_amx", "torch_native"}
RENDEZVOUS = "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"


def install(supply: Callable[[Any], None]) -> None:
    """`supply` is called with each scheduler, before it builds its workers."""
    platform.prepare_process()

    def init_model_worker(stock: Any, scheduler: Any) -> None:
        if scheduler.server_args.device == "cpu":
            from specdial.cpu import linear  # torch may load only once the process is prepared

            supply(scheduler)
            wrap(scheduler, "process_input_requests", linear.note_updates)
        stock(scheduler)

    @on_import("sglang.srt.managers.scheduler")
    def _(module: Any) -> None:
        wrap(module.Scheduler, "init_model_worker", init_model_worker)
        wrap(module, "run_scheduler_process", _meet_within_the_replica)

    @on_import("torch")
    def _(module: Any) -> None:
        if importlib.util.find_spec("specdial_dev"):  # Only a clone has this stand-in.
            stand_in = importlib.import_module("specdial_dev.cpu.memory_saver")
            sys.modules["torch_memory_saver"] = stand_in

    @on_import("sgl_kernel.speculative")
    def _(module: Any) -> None:
        from specdial.cpu import trees

        module.reconstruct_indices_from_tree_mask = trees.links_from_mask

    @on_import("sglang.cli.utils")
    def _(module: Any) -> None:
        # To answer this, `sglang serve` imports a diffusion stack that the environment lacks.
        replace(module, get_is_diffusion_model=platform.do_nothing)


def _meet_within_the_replica(
    stock: Any, server_args: Any, port_args: Any, *args: Any, **kwargs: Any
) -> None:
    """Each replica is a process group with a port of its own, so it needs a file of its own."""
    if server_args.nnodes == 1 and os.environ.get(RENDEZVOUS, "").startswith("file://"):
        os.environ[RENDEZVOUS] += f"-{port_args.nccl_port}"
    stock(server_args, port_args, *args, **kwargs)


def supply_attention(name: str, backend: Any, draft_steps: Any, flags: Any = NO_FLAGS) -> None:
    """Our backend takes the place of SGLang's `name`. The `flags` may ask for GPU ones instead."""
    import torch
    from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS
    from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool
    from sglang.srt.speculative.draft_utils import DraftBackendFactory

    from specdial.cpu import linear, trees

    def for_draft_steps(factory: Any) -> Any:
        steps = factory.speculative_num_steps
        return draft_steps(factory.draft_model_runner, factory.topk, steps) if steps > 1 else None

    ATTENTION_BACKENDS[name] = backend
    prefill = flags.prefill_attention_backend or flags.attention_backend or name
    decode = flags.decode_attention_backend or flags.attention_backend or name
    draft = flags.speculative_draft_attention_backend or decode
    if for_gpus := {prefill, decode, draft} - CPU_BACKENDS:
        cpu_backends.supply(for_gpus)
    if draft in CPU_BACKENDS:
        replace(
            DraftBackendFactory,
            create_decode_backend=for_draft_steps,
            create_draft_extend_backend=lambda factory: backend(factory.draft_model_runner),
        )
    replace(MHATokenToKVPool, _init_kv_copy_and_warmup=platform.do_nothing)
    replace(torch.Tensor, record_stream=platform.do_nothing)
    replace(torch.Tensor, pin_memory=lambda tensor: tensor.clone())  # only a GPU's driver can pin
    replace(torch.cuda, synchronize=platform.do_nothing)
    # A graph would keep a packed weight through an update.
    if torch.backends.mkldnn.is_available() and not platform.imitating_graphs():
        wrap(torch.nn.functional, "linear", linear.linear)
        wrap(torch, "matmul", linear.matmul)

    @on_import("sglang.srt.models.deepseek_common.attention_backend_handler")
    def _(module: Any) -> None:
        # MLA's other form hands over keys that are not in the pool, where this backend reads them.
        module.AttentionBackendRegistry.register(name, module._dispatch_mla_subtype)

    @on_import("sglang.srt.constrained.xgrammar_backend")
    def _(module: Any) -> None:
        replace(module.XGrammarGrammar, apply_vocab_mask=staticmethod(trees.apply_token_bitmask))


def imitate_graphs(runner_module: Any) -> None:
    from sglang.srt.model_executor.forward_batch_info import ForwardMode

    from specdial.cpu import graphs

    def experts(stock: Any, layer: Any, x: Any, routing: Any, config: Any) -> Any:
        # It counts each expert's tokens on the host, so a replay would keep the capture's counts.
        return graphs.launch(stock, layer, x, tuple(routing), config)

    @on_import("sglang.srt.layers.moe.fused_moe_native")
    def _(module: Any) -> None:
        wrap(module, "moe_forward_native", experts)

    graphs.install()
    no_stream = contextlib.nullcontext(SimpleNamespace(stream=None))
    replace(runner_module, graph_capture=lambda *_, **__: no_stream)
    # Each runner would collect garbage twice, which is half of a tiny server's start-up.
    replace(runner_module, freeze_gc=lambda *_: contextlib.nullcontext())
    replace(ForwardMode, is_cpu_graph=ForwardMode.is_cuda_graph)
