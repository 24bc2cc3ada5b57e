"""EAGLE drafting in plain torch, written from the papers' maths, to compare servers with."""

import torch
import torch.nn.functional as F

from support import RELEASE

SKIPS_A_POSITION = RELEASE == "0.5.9"  # between a request's own tokens and the drafted ones


class Reference:
    def __init__(self, models, config, tensors, taps=None):
        """`tensors` have `layers.0` names. `taps` are boundaries; without them it is EAGLE-1."""
        self.target, self.config, self.taps = models.model, config, taps
        shared = {
            "embed_tokens.weight": self.target.model.embed_tokens.weight,
            "lm_head.weight": self.target.lm_head.weight,
        }
        self.weights = {name: t.detach().float() for name, t in (shared | tensors).items()}
        self.offsets = tensors.get("d2t")

    def linear(self, name, x):
        return F.linear(x, self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias"))

    def norm(self, name, x):
        weight = self.weights.get(f"{name}.weight")
        return (
            x
            if weight is None
            else F.rms_norm(x, weight.shape, weight, self.config["rms_norm_eps"])
        )

    def attend(self, layer, x, positions):
        size, count = self.config["head_dim"], len(x)
        q, k, v = (
            self.linear(f"{layer}.{p}_proj", x).view(count, -1, size).transpose(0, 1) for p in "qkv"
        )
        angles = positions[:, None] * self.config["rope_theta"] ** (
            -torch.arange(0, size, 2) / size
        )

        def rotate(heads):
            turned = torch.complex(*heads.chunk(2, -1)) * torch.polar(
                torch.ones_like(angles), angles
            )
            return torch.cat([turned.real, turned.imag], -1)

        q, k = rotate(self.norm(f"{layer}.q_norm", q)), rotate(self.norm(f"{layer}.k_norm", k))
        back = torch.arange(count)[:, None] - torch.arange(count)
        seen = (back >= 0) & (back < self.config.get("sliding_window", count))
        out = F.scaled_dot_product_attention(q, k, v, seen, enable_gqa=True)
        return self.linear(f"{layer}.o_proj", out.transpose(0, 1).flatten(1))

    def step(self, states, tokens, drafted):
        """The next token, and the state that goes with it."""
        positions = torch.arange(len(tokens))
        positions[len(tokens) - drafted :] += SKIPS_A_POSITION
        embedded = self.weights["embed_tokens.weight"][tokens]
        x = states if self.taps else self.linear("fc", torch.cat([embedded, states], -1))
        for index in range(self.config["num_hidden_layers"]):
            layer = f"layers.{index}"
            if index or not self.taps:
                inputs = self.norm(f"{layer}.input_layernorm", x)
            else:
                normed = self.norm(f"{layer}.hidden_norm", x)
                inputs = torch.cat([self.norm(f"{layer}.input_layernorm", embedded), normed], -1)
                x = normed if self.config.get("norm_before_residual") else x
            x = x + self.attend(f"{layer}.self_attn", inputs, positions)
            y = self.norm(f"{layer}.post_attention_layernorm", x)
            y = F.silu(self.linear(f"{layer}.mlp.gate_proj", y)) * self.linear(
                f"{layer}.mlp.up_proj", y
            )
            x = x + self.linear(f"{layer}.mlp.down_proj", y)
        normed = self.norm("norm", x[-1])
        token = int(self.linear("lm_head", normed).argmax())
        offset = 0 if self.offsets is None else int(self.offsets[token])
        return token + offset, normed if self.config.get("norm_output") else x[-1]

    def features(self, tokens):
        states = self.target(torch.tensor([tokens]), output_hidden_states=True).hidden_states
        if not self.taps:
            return states[-1][0]
        joined = self.norm("input_norm", torch.cat([states[tap][0] for tap in self.taps], -1))
        parts = joined.chunk(len(self.taps), -1)
        return self.linear(
            "fc", torch.cat([self.norm(f"fc_norm.{n}", p) for n, p in enumerate(parts)], -1)
        )

    @torch.no_grad()
    def verifies(self, prompt, answer, depth=3):
        """How many a greedy chain takes to give this answer."""
        tokens, known, count = prompt + answer, len(prompt) + 1, 0
        features = self.features(tokens)
        while known < len(tokens):
            states = features[: known - 1]
            for drafted in range(depth):
                guess, state = self.step(states, tokens[1:known], drafted)
                if [guess] != tokens[known : known + 1]:
                    break
                states, known = torch.cat([states, state[None]]), known + 1
            known, count = known + 1, count + 1
        return count
