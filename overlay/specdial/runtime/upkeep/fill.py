"""The fill: the draft's K and V for a token, without a pass of the draft.

In a one-layer draft they depend only on the target's hidden state, the next token and the
position. So no attention, MLP or head has to run.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

Store = Callable[[Any, torch.Tensor, torch.Tensor, torch.Tensor], None]  # layer, slots, k, v

# Of a row's norm. Rounding gives about a tenth of this; a wrong position, token or norm, ten times.
TOLERANCE = {torch.float32: 1e-3, torch.float16: 5e-3, torch.bfloat16: 2e-2}
FP8_TOLERANCE = 0.05  # a few values of a row round the other way, each by a sixteenth or more


def eagle3_features(model: Any, hidden: torch.Tensor) -> torch.Tensor:
    """`model` is the draft's inner one."""
    if hidden.shape[-1] == model.config.hidden_size:
        return hidden.clone()
    if getattr(model, "input_norm", None) is not None:
        hidden = model.input_norm(hidden)
    if getattr(model, "fc_norm", None) is not None:
        taps = zip(model.fc_norm, hidden.chunk(len(model.fc_norm), dim=-1), strict=True)
        hidden = torch.cat([norm(tap.contiguous()) for norm, tap in taps], dim=-1)
    features = model.fc(hidden)
    if isinstance(features, tuple):
        features = features[0]
    if hasattr(model, "_fc_gatherer"):  # Kimi's ranks each compute a part
        features = model._fc_gatherer(features)
    return torch.as_tensor(features)


class Eagle3Fill:
    def __init__(self, model: Any, store: Store) -> None:
        self.model, self.store = model, store
        self.layer = model.midlayer if hasattr(model, "midlayer") else model.layers[0]

    def features(self, hidden: torch.Tensor) -> torch.Tensor:
        """The target's states at the draft's width, which the draft takes in place of the taps.

        Never `hidden` itself: that may be a graph's output buffer.
        """
        return eagle3_features(self.model, hidden)

    def write(
        self,
        features: torch.Tensor,
        next_tokens: torch.Tensor,
        positions: torch.Tensor,
        slots: torch.Tensor,
    ) -> None:
        layer, attention = self.layer, self.layer.self_attn
        embedded = layer.input_layernorm(self.model.embed_tokens(next_tokens))
        x = torch.cat([embedded, layer.hidden_norm(features)], dim=-1)
        qkv, kv_rows = attention.qkv_proj, slice(attention.q_size, None)
        bias = None if qkv.bias is None else qkv.bias[kv_rows].to(x.dtype)
        k, v = F.linear(x, qkv.weight[kv_rows], bias).chunk(2, dim=-1)
        if hasattr(attention, "k_norm"):
            k = attention.k_norm(k.reshape(-1, attention.head_dim)).view(k.shape)
        # The rotary kernels want a query too, and rotate both in place.
        _, k = attention.rotary_emb(positions, k.clone(), k)
        shape = (-1, attention.num_kv_heads, attention.head_dim)
        self.store(attention.attn, slots, k.view(shape), v.view(shape))


def prefill_rows(
    input_ids: torch.Tensor, tails: torch.Tensor, seq_lens: torch.Tensor, new_lens: list[int]
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The next token and position of every row of a prefill, and each request's last row."""
    device = input_ids.device
    # Only the lengths are copied. A copy as long as the prefill could hold the host up behind it.
    lens = torch.tensor(new_lens).to(device, non_blocking=True)
    owner = torch.repeat_interleave(lens, output_size=sum(new_lens))
    last = lens.cumsum(0) - 1
    positions = torch.arange(len(owner), device=device) + (seq_lens - 1 - last)[owner]
    next_tokens = input_ids[: len(owner)].roll(-1)
    return next_tokens.index_copy_(0, last, tails.to(next_tokens.dtype)), positions, last


def mismatch(expected: torch.Tensor, filled: torch.Tensor) -> str | None:
    """Compares [row, ...] tensors. Each row counts alone, so one wrong position cannot hide."""
    want, got = expected.flatten(1).float(), filled.flatten(1).float()
    error = float(((got - want).norm(dim=1) / want.norm(dim=1)).max())
    allowed = TOLERANCE.get(expected.dtype, FP8_TOLERANCE)
    if error <= allowed:  # false for NaN, as when nothing was written
        return None
    return f"the shortcut's K and V differ from the draft's own by {error:.1%}"
