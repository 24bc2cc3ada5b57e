"""What LoRA's tests need beyond the CPU back end.

The interpreter is slow, so the two kernels of a plain projection have torch versions. As on a GPU,
a graph keeps their grid and the tensors of their segments, and reads those as it replays.
"""

import contextlib
import functools

import torch

from specdial.cpu import graphs
from specdial.wrapping import on_import, replace, swapped, wrap

TILE = 16  # rows of the triton backend's kernels


def _segments(starts, slots, ranks, order, count, most_rows):
    for index in range(count):
        rows = torch.arange(starts[index], starts[index + 1])[:most_rows]
        if rank := int(ranks[slots[index]]):
            yield rows if order is None else order[rows].long(), int(slots[index]), rank


def _shrink(x, weights, output, *layout):
    for rows, slot, rank in _segments(*layout):
        output[rows, :rank] = x[rows] @ weights[slot, :rank].T


def _expand(x, weights, output, scalings, *layout):
    for rows, slot, rank in _segments(*layout):
        output[rows] += scalings[slot] * x[rows, :rank] @ weights[slot, :, :rank].T


def _kernels(grid):
    def layout(info):
        places = info.seg_indptr, info.weight_indices, info.lora_ranks, info.permutation
        return *places, *grid(info)

    def shrink(x, weights, batch_info, num_slices=1, stack_num=1):
        assert num_slices == stack_num == 1
        output = x.new_empty(len(x), weights.shape[1])
        graphs.launch(_shrink, x, weights, output, *layout(batch_info))
        return output

    def expand(x, weights, batch_info, base_output, **_):
        graphs.launch(_expand, x, weights, base_output, batch_info.scalings, *layout(batch_info))
        return base_output

    return shrink, expand


def install():
    @on_import("sglang.srt.lora.backend.chunked_backend")
    def _(module):
        a, b = _kernels(lambda info: (len(info.weight_indices), info.max_len))
        replace(module, chunked_sgmv_lora_shrink_forward=a, chunked_sgmv_lora_expand_forward=b)

    @on_import("sglang.srt.lora.backend.triton_backend")
    def _(module):
        a, b = _kernels(lambda info: (info.bs, -(-info.max_len // TILE) * TILE))
        replace(module, sgemm_lora_a_fwd=a, sgemm_lora_b_fwd=b)


def supply_gathers():
    """On a CPU SGLang's copy reads its offsets on the host, and it has no sum of integers."""
    from sglang.srt.distributed import parallel_state
    from sglang.srt.layers import dp_attention

    def total(tensor, group_name):
        parallel_state._groups[group_name]()._all_reduce_in_place(tensor)

    wrap(dp_attention, "memcpy", graphs.launch)
    replace(parallel_state, inplace_all_reduce=total)


def leave_ranks_uneven():
    """As among three ranks or more, a step with no graph does not pad an idle rank."""
    from sglang.srt.layers import dp_attention

    replace(dp_attention, _decode_sum_len_fits_custom_all_reduce=lambda tokens: 0 in tokens)


def supply_triton_v2():
    """It makes its tables only on CUDA, and the interpreter widens some of its masks."""
    from sglang.kernels.ops.lora.common import lora_b
    from triton.runtime.interpreter import interpreter_builder

    @functools.cache
    def geometry(offsets, block, device):
        offsets, out_offsets = lora_b._geometry_inputs(offsets, block, None)
        with swapped(torch.cuda, device=contextlib.nullcontext):
            return lora_b._build_geometry(offsets, block, device, out_offsets)

    def narrowed(place, stock, *args):
        args[place].data = args[place].data.astype(bool)
        return stock(*args)

    for name, place in {"masked_load": 1, "masked_store": 2, "atomic_rmw": 3}.items():
        wrap(interpreter_builder, f"create_{name}", functools.partial(narrowed, place))
    on_import("sglang.srt.lora.dense.runner")(
        lambda module: replace(module, slice_geometry=geometry)
    )
