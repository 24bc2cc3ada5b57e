"""Shows SGLang's own cap and draft width to the code that would size a buffer by ours.

Each of these buffers serves a fast path. A step that does not fit takes NCCL, as on a plain server.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from sglang.srt import runtime_context
from sglang.srt.arg_groups.speculative_hook import _auto_choose_speculative_params
from sglang.srt.distributed.device_communicators import triton_symm_mem_ag
from sglang.srt.layers.logits_processor import LogitsProcessor
from sglang.srt.runtime_context import get_exec, get_parallel, get_schedule, get_spec

from specdial.releases.common.lookup_flags import ON, asked, is_alone
from specdial.releases.sglang_0_5_23.facts import has_plain_cap, stock_cap
from specdial.wrapping import on_import, wrap, wrap_everywhere

SHAPE = ("speculative_num_steps", "speculative_eagle_topk", "speculative_num_draft_tokens")


def stock_shape(server_args: Any, target: Any) -> dict[str, int]:
    """The arguments that SGLang would have chosen where we chose to verify more."""
    ours = [fields for source, fields in server_args._resolved_overrides if source == "specdial"]
    # The translation of vLLM's config is declared under our name too, and is the operator's.
    if not any(SHAPE[0] in fields and "speculative_config" not in fields for fields in ours):
        shape = {}
    else:
        chosen = _auto_choose_speculative_params(server_args, target.hf_config.architectures[0])
        shape = dict(zip(SHAPE, chosen, strict=True))
    if asked(get_spec()) != ON:
        return shape
    if is_alone(get_spec()):  # Without our flags the server would not speculate.
        shape = {SHAPE[2]: 1}
    widest = shape.get(SHAPE[2], get_spec().speculative_num_draft_tokens)
    return {**shape, "max_speculative_num_draft_tokens": widest}


def keep(server_args: Any, target: Any) -> None:
    cap, shape = stock_cap(server_args), stock_shape(server_args, target)
    given = None if has_plain_cap(server_args) else cap  # A plain server's arguments have none.

    @contextlib.contextmanager
    def as_stock() -> Iterator[None]:
        with get_schedule().override(max_running_requests=given), get_spec().override(**shape):
            yield

    @as_stock()
    def read(stock: Any, *args: Any, **kwargs: Any) -> Any:
        return stock(*args, **kwargs)

    wrap_everywhere(triton_symm_mem_ag, "recommended_max_tokens", read)
    wrap_everywhere(runtime_context, "pre_capture_activation_reserve_mb", read)
    wrap(LogitsProcessor, "__init__", read)

    # These are handed their rows. They are made once, before the depths are.
    @as_stock()
    def stock_rows() -> int:
        requests = max(cap // get_parallel().attn_dp_size, 1)
        return int(requests * get_spec().speculative_num_draft_tokens)

    def merge(stock: Any, rows: int, *args: Any) -> Any:
        return stock(min(rows, stock_rows()), *args)

    def reduce(stock: Any, communicator: Any, *, hidden: int, max_rows: int | None) -> None:
        """A plain server reduces its largest decode step here, so an off step does too."""
        decoded = get_exec().graph.cuda_graph_config.decode.max_bs
        rows = max_rows and min(max_rows, max(stock_rows(), decoded))
        stock(communicator, hidden=hidden, max_rows=rows)

    # The earlier releases lack these modules.
    @on_import("sglang.srt.distributed.device_communicators.vocab_gather")
    def gather(module: Any) -> None:
        wrap_everywhere(module, "_default_symm_rows", read)

    @on_import("sglang.srt.distributed.device_communicators.pcie_ipc_ar")
    def over_pcie(module: Any) -> None:
        wrap(module.PcieIpcCommunicator, "prepare", reduce)

    @on_import("sglang.srt.layers.attention.dsa.dsa_dcp_sharded")
    def sharded_indexer(module: Any) -> None:
        wrap_everywhere(module, "init_dcp_topk_merge", merge)
        wrap_everywhere(module, "init_dcp_candidate_all_gather", merge)
        wrap_everywhere(module, "init_dcp_fused_topk", merge)
