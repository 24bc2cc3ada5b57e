"""Fills for EAGLE-1/2 and MTP drafts, which mix the token and the state before an ordinary layer.

They call the layer's own projections, so quantised weights need nothing special.
"""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from specdial.runtime.upkeep.fill import Store


class LayerFill(ABC):
    layer: Any

    def __init__(self, model: Any, store: Store) -> None:
        self.model, self.store = model, store

    @abstractmethod
    def mixed(self, embedded: Tensor, features: Tensor) -> Tensor:
        """The input of the layer's attention."""

    def features(self, hidden: Tensor) -> Tensor:
        return hidden.clone()  # it may be a graph's output buffer

    def write(
        self, features: Tensor, next_tokens: Tensor, positions: Tensor, slots: Tensor
    ) -> None:
        attention = self.layer.self_attn
        x = self.mixed(self.model.embed_tokens(next_tokens), features)
        if hasattr(attention, "attn_mqa"):
            self.store(attention.attn_mqa, slots, *_latents(attention, x, positions))
        else:
            self.store(attention.attn, slots, *_keys_and_values(attention, x, positions))


class EagleFill(LayerFill):
    def __init__(self, model: Any, store: Store) -> None:
        super().__init__(model, store)
        self.layer = model.layers[0]

    def mixed(self, embedded: Tensor, features: Tensor) -> Tensor:
        return torch.as_tensor(self.model.fc(torch.cat([embedded, features], dim=-1)))


class NextNFill(LayerFill):
    def __init__(self, model: Any, store: Store) -> None:
        super().__init__(model, store)
        self.layer = model.decoder

    def mixed(self, embedded: Tensor, features: Tensor) -> Tensor:
        model = self.model
        x = model.eh_proj(torch.cat([model.enorm(embedded), model.hnorm(features)], dim=-1))
        return torch.as_tensor(self.layer.input_layernorm(x[0] if isinstance(x, tuple) else x))


def _keys_and_values(attention: Any, x: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    sizes = [attention.q_size, attention.kv_size, attention.kv_size]
    q, k, v = attention.qkv_proj(x)[0].split(sizes, dim=-1)
    if getattr(attention, "use_qk_norm", False):
        k = attention.k_norm(k.reshape(-1, attention.head_dim)).view(k.shape)
    _, k = attention.rotary_emb(positions, q, k)
    shape = (-1, attention.num_kv_heads, attention.head_dim)
    return k.view(shape), v.view(shape)


def _latents(attention: Any, x: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """MLA caches one row for a token: its compressed K and V, and then a rotary key."""
    apart = getattr(attention, "kv_a_proj_with_mqa", None)
    sizes = [attention.kv_lora_rank, attention.qk_rope_head_dim]
    projected = (attention.fused_qkv_a_proj_with_mqa if apart is None else apart)(x)[0]
    latent, rotary = projected[:, -sum(sizes) :].split(sizes, dim=-1)
    latent, rotary = attention.kv_a_layernorm(latent.contiguous())[:, None], rotary[:, None]
    if attention.rotary_emb is not None:
        _, rotary = attention.rotary_emb(positions, rotary.clone(), rotary)
    return torch.cat([latent, rotary], dim=-1), latent
