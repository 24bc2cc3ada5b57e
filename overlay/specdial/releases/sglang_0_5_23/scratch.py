"""Sizes a hybrid target's scratch for verify by the batches that can speculate.

SGLang keeps a state for each draft token of every request that may run, which is why it lets only
48 run. An off step that is a true decode needs none.
"""

from typing import Any

from sglang.srt.layers.attention.linear import gdn_backend
from sglang.srt.mem_cache import memory_pool
from sglang.srt.mem_cache.kv_cache_configurator import KVCacheConfigurator
from sglang.srt.model_executor.runner.eager_runner import EagerRunner
from sglang.srt.runtime_context import get_context, get_schedule, get_spec

from specdial.releases.common.lookup_flags import is_alone
from specdial.releases.sglang_0_5_23 import pool
from specdial.releases.sglang_0_5_23.decode import as_plain_server
from specdial.wrapping import swapped, wrap


def keep_for(rows: int) -> None:
    """One more row is spare. It takes whatever lies beyond."""

    def make_pool(stock: Any, states: Any, **kwargs: Any) -> None:
        stock(states, **{**kwargs, "spec_state_size": min(kwargs["spec_state_size"], rows)})

    def places(stock: Any, *args: Any) -> Any:
        return stock(*args).clamp_(max=rows)

    def share_memory(stock: Any, configurator: Any, gib: float) -> float:
        return states_take(stock, configurator, gib, rows)

    wrap(EagerRunner, "_flashinfer_autotune", _tune_off_steps_too)
    wrap(memory_pool.MambaPool, "__init__", make_pool)
    wrap(KVCacheConfigurator, "_handle_max_mamba_cache", share_memory)
    wrap(gdn_backend, "build_verify_intermediate_state_indices", places)


def _tune_off_steps_too(stock: Any, runner: Any, *, buffers: Any, batch_size: int) -> None:
    """FlashInfer tunes up to its pass's tokens. The scratch limits a verify, but not a decode."""
    stock(runner, buffers=buffers, batch_size=batch_size)
    target, cap = runner.model_runner, runner._eager_max_bs
    if target.is_draft_worker or batch_size * target.decode_num_tokens_per_req() >= cap:
        return
    with as_plain_server(target):
        stock(runner, buffers=runner._alloc_dummy_decode_buffers(cap), batch_size=cap)


def states_take(stock: Any, configurator: Any, gib: float, rows: int) -> float:
    """Returns what is left for the KV cache. States get the scratch that is saved, as far as the
    cap on requests needs them, so they have the share that a plain server gives them."""
    scratch_bytes, saved = configurator._spec_intermediate_bytes, [0, 1]

    def for_fewer(count: int, state_bytes: int, scale: float) -> int:
        needed = int(scratch_bytes(min(count, rows + 1), state_bytes, scale))
        saved[:] = scratch_bytes(count, state_bytes, scale) - needed, state_bytes
        return needed

    if configurator.spec_algorithm.is_none():
        return float(stock(configurator, gib))
    given, least = get_schedule().max_mamba_cache_size is not None, 0
    if is_alone(get_spec()):  # It runs as many requests as a plain server, whatever that takes.
        with pool.trying(None, {}), pool.without_speculation(configurator):
            stock(configurator, gib)
            least = get_schedule().max_mamba_cache_size
    with swapped(type(configurator), _spec_intermediate_bytes=staticmethod(for_fewer)):
        left = float(stock(configurator, gib))
    saved_bytes, state_bytes = saved
    if given:
        return left
    states, cap = get_schedule().max_mamba_cache_size, get_schedule().max_running_requests
    wanted = cap // configurator.attn_dp_size * configurator._calculate_mamba_ratio()
    more = max(min(saved_bytes // state_bytes, wanted - states), least - states, 0)
    get_context().override("specdial", max_mamba_cache_size=states + more)
    return left - float(more * state_bytes) / (1 << 30)
