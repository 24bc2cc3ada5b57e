"""Tiny random models for multi-layer EAGLE, and a view of what their steps accept.

As in `families`, the head maps a token's embedding to the next id, and the context overrules that
part of the time. Each of the draft's layers passes its token's embedding on to that head.
"""

import itertools
from collections import ChainMap
from typing import NamedTuple

import torch

from specdial.tools.gpucheck import tiny
from specdial.wrapping import wrap
from support.families import LATENT, MIXER, counts_up
from support.runs import ALWAYS, Request, prompts, run

LAYERS = 3
GAIN = 0.5  # of each of the target's layers


def _with_vocabulary():
    weights = tiny.Weights(0)
    weights.random("model.embed_tokens", tiny.VOCABULARY, tiny.WIDTH, 1)
    weights.random("lm_head", tiny.VOCABULARY, tiny.WIDTH, 1)
    counts_up(weights, gain=3)
    return weights


def _save(folder, config, weights):
    tiny.write_tokenizer(tiny.save(folder / "target", config, weights))
    return folder / "target"


def mimo_v2(folder):
    """Sliding layers with a pool of their own. Each of the draft's reads the target's states."""
    weights = _with_vocabulary()
    weights.norms("model.norm")
    for index in range(2):
        weights.layer(f"model.layers.{index}", tiny.WIDTH, GAIN)
    for name in (f"model.mtp.layers.{index}" for index in range(LAYERS)):
        weights.layer(name, tiny.WIDTH, 0.2)
        weights.norms(*(f"{name}.{norm}" for norm in ("enorm", "hnorm", "final_layernorm")))
        weights[f"{name}.eh_proj.weight"] = MIXER.clone()
    config = {
        **{"architectures": ["MiMoV2FlashForCausalLM"], "model_type": "mimo_v2_flash"},
        **{"num_hidden_layers": 2, "hybrid_layer_pattern": [0, 1], "moe_layer_freq": [0, 0]},
        **{"swa_num_attention_heads": tiny.HEADS, "swa_num_key_value_heads": tiny.KV_HEADS},
        **dict.fromkeys(("v_head_dim", "swa_head_dim", "swa_v_head_dim"), tiny.HEAD_DIM),
        **{"sliding_window": 8, "sliding_window_size": 8, "layernorm_epsilon": 1e-5},
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4},
    }
    return _save(folder, config, weights)


def _gated_norms(weights, *names, width=tiny.WIDTH):
    for name in names:
        weights[f"{name}.weight"] = torch.zeros(width)  # these norms add 1
        weights.random(f"{name}.gate_up_lowrank", 16, width, 0.1)
        weights.random(f"{name}.gate_down_lowrank", width, 16, 0.1)


def _latent_attention(weights, name, gain):
    rank, rotary, plain = 32, 64, 32
    weights.random(f"{name}.q_a_proj", rank, tiny.WIDTH, 1)
    weights.random(f"{name}.q_b_proj", tiny.HEADS * (plain + rotary), rank, 1.5)
    weights.random(f"{name}.kv_a_proj_with_mqa", rank + rotary, tiny.WIDTH, 1.5)
    weights.random(f"{name}.kv_b_proj", tiny.HEADS * 2 * plain, rank, 1)
    weights.random(f"{name}.o_proj", tiny.WIDTH, tiny.HEADS * plain, 2 * gain)
    _gated_norms(weights, f"{name}.q_a_layernorm", f"{name}.kv_a_layernorm", width=rank)


def _delta_rule(weights, name, gain):
    heads, width = 2, 32
    weights.random(f"{name}.in_proj_qkvz", 4 * heads * width, tiny.WIDTH, 1)
    weights.random(f"{name}.in_proj_ba", 2 * heads, tiny.WIDTH, 1)
    weights.random(f"{name}.out_proj", tiny.WIDTH, heads * width, gain)
    weights[f"{name}.conv1d.weight"] = weights.random(name, 3 * heads * width, 4, 1)[:, None]
    del weights[f"{name}.weight"]
    weights[f"{name}.norm.weight"] = torch.ones(width)
    weights[f"{name}.A_log"], weights[f"{name}.dt_bias"] = -torch.ones(heads), torch.zeros(heads)


def gigachat_3_5(folder):
    """A hybrid with MLA. Each of the draft's layers reads the states of the one before."""
    weights = _with_vocabulary()
    _gated_norms(weights, "model.norm")
    for index in range(2 + LAYERS):
        name, gain = f"model.layers.{index}", GAIN if index < 2 else 0.2
        (_latent_attention if index else _delta_rule)(weights, f"{name}.self_attn", gain)
        weights.mlp(f"{name}.mlp", gain)
        _gated_norms(weights, f"{name}.input_layernorm", f"{name}.post_attention_layernorm")
        if index >= 2:
            _gated_norms(weights, f"{name}.enorm", f"{name}.hnorm", f"{name}.shared_head.norm")
            weights[f"{name}.eh_proj.weight"] = MIXER.clone()
    config = {
        **{"architectures": ["GigaChat35ForCausalLM"], "model_type": "gigachat3_5", **LATENT},
        **{"num_hidden_layers": 2, "full_attention_layers": [1], "first_k_dense_replace": 2},
        **{"linear_num_key_heads": 2, "linear_num_value_heads": 2, "layernorm_type": "pre"},
        **{"linear_key_head_dim": 32, "linear_value_head_dim": 32, "gated_attention": False},
        **{"num_nextn_predict_layers": LAYERS, "use_mla_scaling_factor": False},
    }
    return _save(folder, config, weights)


class Seen(NamedTuple):
    """Of one decode step."""

    depth: int
    kept: list[int]  # the guesses that each request accepted
    # The log odds of the first layer's next guess, by prompt and length. That layer reads no guess,
    # so they depend only on the text and on a whole cache.
    odds: dict[tuple[tuple[int, ...], int], float]


def watch(probe):
    """The steps since the last call."""

    def forward(stock, worker_pass, batch, step, **kwargs):
        result = stock(worker_pass, batch, step, **kwargs)
        if batch.reqs and not step.prefill:
            texts = [tuple(req.origin_input_ids) for req in batch.reqs]
            places = zip(texts, result.new_seq_lens.tolist(), strict=True)
            state = result.next_draft_input  # under rejection sampling its guesses are random
            best = state.topk_p if state.draft_probs is None else state.draft_probs.amax(-1)
            odds = best[:, 0].logit().tolist()
            kept = (result.accept_lens - 1).tolist()
            probe.seen.append(Seen(step.depth, kept, dict(zip(places, odds, strict=True))))
        return result

    if not hasattr(probe, "seen"):
        wrap(probe.attached.driver, "forward", forward)
    seen, probe.seen = getattr(probe, "seen", []), []
    return seen


def watched(server, *args, **options):
    """A run, and its steps."""
    server.probe("call", watch)
    return run(server, *args, **options), server.probe("call", watch)


def after_last_off_step(seen):
    return list(itertools.takewhile(lambda step: step.depth, reversed(seen)))[::-1]


def odds_gap(first, second):
    ours, theirs = (ChainMap(*(step.odds for step in seen)) for seen in (first, second))
    gaps = [abs(ours[place] - theirs[place]) for place in ours.keys() & theirs.keys()]
    assert len(gaps) > 10
    return max(gaps)


def scales(probe):
    """Of each layer's mixer, against the one that it began with."""
    mixers = (runner.model.model.eh_proj for runner in probe.attached.driver.draft.runners)
    return [round(float(mixer.weight.norm() / MIXER.norm())) for mixer in mixers]


def scale_mixers(weights):
    for index in range(LAYERS):
        weights[f"model.mtp.layers.{index}.eh_proj.weight"] *= index + 2


def assert_looks_up(server):
    """A bias confines the answers to three tokens, so that they repeat."""
    sampling = {"logit_bias": {"5": 50, "17": 50, "60": 50}}
    requests = [Request(prompt, 24, sampling=sampling) for prompt in prompts(2, seed=4)]
    plain = run(server, requests, 0)
    assert plain.modes == [False]
    for setting in (ALWAYS, "5:1"):
        looked_up = run(server, requests, setting)
        assert looked_up.tokens == plain.tokens
        assert looked_up.counters["lookup_accepted_tokens"] > 0
