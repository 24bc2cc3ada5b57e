"""The draft as it is trained: one EAGLE-3 layer, unrolled over its own outputs."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from specdial_dev.training.answers import Sample

HEADS, HEAD_DIM, MLP_WIDTH, ROPE_THETA = 6, 64, 1152, 100_000.0


def _rotate(x: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    angles = positions[:, None] * ROPE_THETA ** (-torch.arange(0, HEAD_DIM, 2) / HEAD_DIM)
    a, b = x.chunk(2, -1)
    return torch.cat([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()], -1)


def _heads(x: torch.Tensor) -> torch.Tensor:
    return x.view(len(x), HEADS, HEAD_DIM).transpose(0, 1)


class Draft(nn.Module):
    def __init__(self, target: Any, vocabulary: torch.Tensor, tap_scale: torch.Tensor) -> None:
        super().__init__()
        self.target_config = target.config
        width, inner = target.config.hidden_size, HEADS * HEAD_DIM
        self.vocabulary, self.tap_scale = vocabulary, tap_scale
        self.embedding = target.model.embed_tokens.weight.detach()
        # The target's own rows, frozen: there is too little text to learn a head from.
        # Softmax ignores their large common part.
        head = target.lm_head.weight.detach()[vocabulary]
        self.head = head - head.mean(0)

        self.fc = nn.Linear(3 * width, width, bias=False)
        self.q_proj, self.k_proj, self.v_proj = (
            nn.Linear(2 * width, inner, bias=False) for _ in range(3)
        )
        self.o_proj = nn.Linear(inner, width, bias=False)
        self.gate_proj, self.up_proj = (nn.Linear(width, MLP_WIDTH, bias=False) for _ in range(2))
        self.down_proj = nn.Linear(MLP_WIDTH, width, bias=False)
        self.input_layernorm, self.hidden_norm, self.post_attention_layernorm, self.norm = (
            nn.RMSNorm(width, target.config.rms_norm_eps) for _ in range(4)
        )
        with torch.no_grad():
            # The new token reaches the output only through attention, so half the heads
            # start out attending to their own position.
            self.q_proj.weight[: inner // 2] *= 2
            self.k_proj.weight[: inner // 2] = self.q_proj.weight[: inner // 2]
            self.fc.weight.mul_(0.3)
            self.norm.weight.mul_(0.7)

    def forward(self, sample: Sample, steps: int) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Returns the loss and the rate of agreement with the target, for each draft step."""
        tokens, first = sample["tokens"], sample["prompt_length"] - 1
        # Row t pairs the taps at t with token t+1, and learns the target's output at t+1.
        wanted = (sample["final"][first + 1 :].float() @ self.head.T).softmax(-1)
        known = torch.isin(tokens[first + 2 :], self.vocabulary)
        hidden = self.fc(sample["taps"][:-1].float() * self.tap_scale)
        embedded = self.input_layernorm(self.embedding[tokens[1:-1]])
        positions = torch.arange(len(hidden))
        keys: list[torch.Tensor] = []
        values: list[torch.Tensor] = []
        results = []

        for step in range(min(steps, len(wanted))):
            count, start = len(wanted) - step, first + step if step else 0
            x = torch.cat([embedded[start:], self.hidden_norm(hidden[: len(embedded) - start])], -1)
            keys.append(_rotate(_heads(self.k_proj(x)), positions[start:]))
            values.append(_heads(self.v_proj(x)))
            q = _rotate(_heads(self.q_proj(x[-count:])), positions[-count:])
            hidden = hidden[:count] if step else hidden[first:]
            hidden = hidden + self.o_proj(self._attend(q, keys, values, first))
            x = self.post_attention_layernorm(hidden)
            hidden = hidden + self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))

            logits = self.norm(hidden) @ self.head.T
            # Greedy acceptance needs the top token, so the soft labels are sharpened.
            labels = F.normalize(wanted[step:].square(), p=1, dim=-1)
            loss = (F.cross_entropy(logits, labels, reduction="none") * known[step:]).sum()
            hits = self.vocabulary[logits.argmax(-1)] == tokens[first + 2 + step :]
            results.append((loss, hits.float().mean()))
        return results

    @staticmethod
    def _attend(
        q: torch.Tensor, keys: list[torch.Tensor], values: list[torch.Tensor], first: int
    ) -> torch.Tensor:
        """Causal over the first step's keys, plus each row's own keys from later steps."""
        count, length = q.shape[1], keys[0].shape[1]
        future = torch.ones(count, length, dtype=torch.bool).triu(first + 1)
        scores = [(q @ keys[0].mT).masked_fill(future, -torch.inf)]
        scores += [(q * k[:, :count]).sum(-1, keepdim=True) for k in keys[1:]]
        weights = (torch.cat(scores, -1) * HEAD_DIM**-0.5).softmax(-1)
        out = weights[..., :length] @ values[0]
        for index, v in enumerate(values[1:]):
            out = out + weights[..., length + index, None] * v[:, :count]
        return out.transpose(0, 1).flatten(1)

    def checkpoint(self) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
        """The config and tensors, in the layout that every supported SGLang release loads."""
        target = self.target_config
        tensors = {"fc.weight": self.fc.weight * self.tap_scale, "lm_head.weight": self.head}
        for name, weight in self.named_parameters():
            if name.startswith(("q_", "k_", "v_", "o_")):
                tensors[f"midlayer.self_attn.{name}"] = weight
            elif "_proj" in name:
                tensors[f"midlayer.mlp.{name}"] = weight
            elif name != "fc.weight":
                tensors[name if name == "norm.weight" else f"midlayer.{name}"] = weight
        tensors = {name: tensor.detach().bfloat16() for name, tensor in tensors.items()}
        tensors["d2t"] = self.vocabulary - torch.arange(len(self.vocabulary))
        tensors["t2d"] = torch.isin(torch.arange(target.vocab_size), self.vocabulary)
        shared = ("hidden_size", "vocab_size", "max_position_embeddings", "rms_norm_eps")
        config = {
            "architectures": ["LlamaForCausalLMEagle3"],
            # transformers 5 insists that a llama's heads divide its width. qwen3 has the same keys.
            "model_type": "qwen3" if target.hidden_size % HEADS else "llama",
            "num_hidden_layers": 1,
            "num_attention_heads": HEADS,
            "num_key_value_heads": HEADS,
            "head_dim": HEAD_DIM,
            "intermediate_size": MLP_WIDTH,
            "hidden_act": "silu",
            "rope_theta": ROPE_THETA,
            "draft_vocab_size": len(self.vocabulary),
            "tie_word_embeddings": False,
            "torch_dtype": "bfloat16",
            **{key: getattr(target, key) for key in (*shared, "bos_token_id", "eos_token_id")},
        }
        return config, tensors
