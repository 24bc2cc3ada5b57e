"""What a hybrid target's recurrent states need when decode steps and verifies alternate.

A verify keeps a state for each node and commits one afterwards. A decode step updates in place.
"""

from typing import Any

import torch
from sglang.srt.configs.hybrid_arch import mambaish_config
from sglang.srt.runtime_context import get_exec
from sglang.srt.speculative import spec_utils

from specdial.releases.sglang_0_5_23.names import keeps_extra_states, ring_indices
from specdial.wrapping import on_import, replace, wrap


def _state_pool(runner: Any) -> Any:
    return runner.attn_backend.linear_attn_backend.state_pool


def commit_after_every_verify() -> None:
    """KDA can leave a verify's state in scratch for the next verify to start from. A decode step,
    or a verify of another width, would then read a stale one."""

    @on_import("sglang.srt.layers.attention.linear.kda_backend")
    def refuse(module: Any) -> None:
        replace(module.KDAAttnBackend, _can_fuse_accept_state=staticmethod(lambda kernel: False))


def keep_room_in_rings(width: int) -> None:
    """SGLang folds a ring before another step of this one's width would overflow it. The next
    step may have the full `width`."""
    from sglang.kernels.ops.attention.linear import gdn_replayssm_spec_decode as rings

    def commit(stock: Any, **kwargs: Any) -> None:
        stock(**{**kwargs, "max_spec_len": width})

    wrap(rings, "commit_gdn_replayssm_spec", commit)


class RecurrentStates:
    def __init__(self, runner: Any) -> None:
        self.runner = runner
        self.exist = mambaish_config(runner.model_config) is not None
        self.verified = False  # whether any step has verified since the last decode step

    def before_decode(self, step: Any) -> None:
        """`step` is a plain decode batch, whose lengths include its token."""
        spec_utils.prepare_mamba_track_for_verify(step)
        if keeps_extra_states() and step.mamba_track_indices is not None:
            # The scheduler expects a checkpoint for the radix cache at each multiple of this.
            grid = spec_utils.mamba_track_grid(step.tree_cache.page_size)
            step.mamba_track_mask = (step.seq_lens % grid == 0) & (step.mamba_track_indices >= 0)
        if self.verified and get_exec().mamba.enable_linear_replayssm_spec:
            self._fold_rings(step)
        self.verified = False

    def _fold_rings(self, step: Any) -> None:
        """ReplaySSM leaves the latest tokens in a ring, which a decode step does not read."""
        from sglang.kernels.ops.attention.linear import gdn_replayssm_spec_decode as rings

        pool = _state_pool(self.runner)
        if pool.replayssm_cache_base is None:  # the other kinds fold at every commit
            return
        states = pool.mamba_cache
        slots, units = ring_indices(self.runner, step.req_pool_indices)
        pool.replayssm_is_flush[units] = (pool.replayssm_spec_write_pos[units] > 0).to(torch.int8)
        rings.commit_gdn_replayssm_circular(
            checkpoint_state=states.temporal,
            d_cache=states.replayssm_d,
            k_cache=states.replayssm_k,
            g_cache=states.replayssm_g,
            d_residual_cache=states.replayssm_rawv,
            k_residual_cache=states.replayssm_rawk,
            state_batch_indices=slots,
            replay_indices=units,
            write_pos=pool.replayssm_spec_write_pos,
            cache_base=pool.replayssm_cache_base,
            is_flush=pool.replayssm_is_flush,
            accept_lens=torch.ones_like(units),
        )
