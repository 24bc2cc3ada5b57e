"""The target's greedy answers, with the hidden states that the draft learns from."""

from typing import Any, TypedDict

import torch
import torch.nn.functional as F
from transformers import AttentionInterface

ATTENTION = "specdial_preallocated"


class Sample(TypedDict):
    tokens: torch.Tensor  # prompt and answer
    prompt_length: int
    taps: torch.Tensor  # a row for every token but the last
    final: torch.Tensor  # the input of the target's head, likewise


class _Cache:
    """Allocated once. transformers' caches copy or expand K and V each step, at twice the cost."""

    def __init__(self, visible: torch.Tensor) -> None:
        self.visible = visible  # [row, position]; prompts are padded on the left
        self.layers: dict[int, torch.Tensor] = {}
        self.length = 0

    def keep(self, rows: torch.Tensor) -> None:
        self.visible = self.visible[rows]
        for index, kv in self.layers.items():
            self.layers[index] = kv[:, rows]

    def attend(self, index: int, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        rows, kv_heads, new, width = k.shape
        if index not in self.layers:
            self.layers[index] = k.new_empty(2, rows, kv_heads, self.visible.shape[1], width)
        keys, values = self.layers[index][:, :, :, : self.length + new]
        keys[:, :, self.length :], values[:, :, self.length :] = k, v
        mask = self.visible[:, None, None, : self.length + new]
        if new == 1:
            grouped = q.reshape(rows, kv_heads, -1, width)
            return F.scaled_dot_product_attention(grouped, keys, values, mask).reshape(q.shape)
        mask = mask & torch.ones(new, new, dtype=torch.bool).tril() | torch.eye(new).bool()
        return F.scaled_dot_product_attention(q, keys, values, mask, enable_gqa=True)


def _attention(module: Any, *qkv: torch.Tensor, cache: _Cache, **_: Any) -> Any:
    return cache.attend(module.layer_idx, *qkv[:3]).transpose(1, 2), None


AttentionInterface.register(ATTENTION, _attention)


@torch.no_grad()
def answer(target: Any, prompts: list[list[int]], limit: int) -> list[Sample]:
    """Answers one batch. `target` must have been loaded with `attn_implementation=ATTENTION`."""
    config = target.config
    depth, width = config.num_hidden_layers, max(map(len, prompts))
    padding = torch.tensor([width - len(prompt) for prompt in prompts])
    tokens = torch.tensor([[0] * (width - len(p)) + p + [0] * limit for p in prompts])
    positions = torch.arange(width + limit) - padding[:, None]
    states = torch.empty(*tokens.shape, 4 * config.hidden_size, dtype=torch.bfloat16)
    ends = torch.full_like(padding, width + limit)
    cache, rows = _Cache(positions >= 0), torch.arange(len(prompts))

    for end in range(width, width + limit):
        new = slice(cache.length, end)
        hidden = target.model(
            tokens[rows, new],
            position_ids=positions[rows, new].clamp(min=0),
            use_cache=False,
            output_hidden_states=True,
            cache=cache,
        ).hidden_states
        cache.length = end
        kept = [hidden[boundary] for boundary in (2, depth // 2, depth - 3, depth)]
        states[rows, new] = torch.cat(kept, -1).bfloat16()
        tokens[rows, end] = target.lm_head(hidden[depth][:, -1]).argmax(-1)
        stopped = rows[tokens[rows, end] == config.eos_token_id]
        ends[stopped] = ends[stopped].clamp(max=end + 1)
        live = ends[rows] > end + 1
        if not live.any():
            break
        if live.float().mean() < 0.9:  # dropping rows copies the cache, so wait for several
            rows = rows[live]
            cache.keep(live)

    split = 3 * config.hidden_size
    return [
        Sample(
            tokens=tokens[row, start:end].clone(),
            prompt_length=width - start,
            taps=states[row, start : end - 1, :split].clone(),
            final=states[row, start : end - 1, split:].clone(),
        )
        for row, (start, end) in enumerate(zip(padding.tolist(), ends.tolist(), strict=True))
    ]
