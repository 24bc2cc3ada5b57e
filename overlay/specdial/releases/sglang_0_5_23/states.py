"""Foresees what a hybrid's recurrent states will take, with SGLang's own code and no weights."""

from typing import Any

from sglang.srt.configs import hybrid_arch
from sglang.srt.mem_cache.kv_cache_configurator import KVCacheConfigurator
from sglang.srt.runtime_context import get_schedule
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

from specdial.releases.common.launch import attention_tp_size
from specdial.releases.sglang_0_5_23 import pool, scratch
from specdial.releases.sglang_0_5_23.names import without_groups
from specdial.runtime.upkeep.coverage import attention_ranks

GIB = 1 << 30


class Unloaded(KVCacheConfigurator):  # type: ignore[misc]
    """It has only what the sizing of states reads."""

    pp_size, allocate_intermediate_ssm, is_draft_worker = 1, True, False
    extra_mamba_cache_bytes_per_req = extra_mamba_cache_bytes_per_request_row = 0

    def __init__(self, args: Any, target: Any) -> None:
        self.model_config, self.attn_dp_size = target, attention_ranks(args)
        self.spec_algorithm = SpeculativeAlgorithm.from_string(args.speculative_algorithm)
        self.mambaish_config = hybrid_arch.mambaish_config(target)
        self.hybrid_gdn_config = hybrid_arch.hybrid_gdn_config(target)
        if hasattr(hybrid_arch, "hybrid_kda_config"):
            self.hybrid_kda_config = hybrid_arch.hybrid_kda_config(target)
        else:  # Before 0.5.21 the parallel sizes are read from this.
            self.ps = self

    def fused_entry_bytes(self, pool_name: str) -> None:
        """No draft shares the states' pool."""

    def _linear_lossless_verify_enabled(self) -> bool:
        """It depends on the kernels, which a scheduler would have chosen by now."""
        from sglang.srt.configs import model_execution as execution
        from sglang.srt.runtime_context import install_model_execution_configs

        role = execution.ModelRole.TARGET
        if self.hybrid_gdn_config is not None and execution.model_execution_config(role) is None:
            install_model_execution_configs(
                execution.resolve_model_execution_configs({role: self.model_config})
            )
        return bool(super()._linear_lossless_verify_enabled())


def left_for_kv(
    args: Any, target: Any, rows: int | None, available: float, cap: int, as_stock: bool
) -> tuple[float, int]:
    """The bytes that are left, and the requests for which a rank has states.

    `rows` are those of the scratch for verify, if it is not for every request.
    """
    sizing, share = Unloaded(args, target), KVCacheConfigurator._handle_max_mamba_cache
    with pool.trying(cap, {}), without_groups(attention_tp_size(args)):
        if rows and not as_stock:
            left = scratch.states_take(share, sizing, available / GIB, rows)
        else:
            with pool.as_stock(sizing):
                left = share(sizing, available / GIB)
        return left * GIB, get_schedule().max_mamba_cache_size // sizing._calculate_mamba_ratio()
