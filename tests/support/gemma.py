"""A tiny random Gemma 4, and an assistant that is right often but not always.

The target's head maps a token's embedding to the next id, and the context overrules that part of
the time. The assistant passes the embedding on to a copy of that head. The target's state and its
KV cache both move the assistant's guess, so a fault in either shows.
"""

from typing import NamedTuple

import numpy as np
import torch
import transformers
from safetensors.torch import load_file

from specdial.tools.gpucheck import tiny
from specdial.wrapping import wrap
from support import architectures, families, fleet, since

WINDOW = 8
CENTROIDS = 32
NARROW = 112  # the assistant's width
# As in the real ones, the two kinds of layer differ in their heads, and full layers use K as V.
ATTENTION = {
    **{"head_dim": 32, "num_key_value_heads": 4, "sliding_window": WINDOW},
    **{"global_head_dim": 64, "num_global_key_value_heads": 2, "attention_k_eq_v": True},
    **{"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0},
}
VISION = {
    **{"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 16},
    **{"num_attention_heads": 2, "num_key_value_heads": 2, "position_embedding_size": 16},
}
PAIR = ["sliding_attention", "full_attention"]


def _soften(weights, gain):
    """Gemma normalises what each layer adds, and does not scale attention's scores."""
    for name, weight in weights.items():
        if "post_attention_layernorm" in name or "post_feedforward_layernorm" in name:
            weight.fill_(gain)
        elif "q_norm" in name:
            weight.fill_(0.3)


def write_target(folder, pairs=1, **changes):
    def change(weights):
        families.counts_up(weights, gain=1)
        _soften(weights, 1.5 / pairs**0.5)

    layers = {"num_hidden_layers": 2 * pairs, "layer_types": PAIR * pairs}
    architectures.write(folder, "gemma4_text", **{**ATTENTION, **layers, **changes})
    families.edit(folder, change)
    return folder


def write_with_vision(folder, target):
    """The target as Gemma 4 is published: inside a model that has a vision tower too."""
    text = transformers.AutoModelForCausalLM.from_pretrained(target)
    config = transformers.Gemma4Config(
        text_config=text.config, vision_config=VISION, tie_word_embeddings=False
    )
    config.language_model_only = True  # the processor of images would need torchvision
    model = transformers.Gemma4ForConditionalGeneration(config)
    model.model.language_model, model.lm_head = text.model, text.lm_head
    model.save_pretrained(folder)
    tiny.write_tokenizer(folder)
    return folder


def write_assistant(folder, target, centroids=False, window=WINDOW):
    torch.manual_seed(1)
    text = {**architectures.SHAPE, **ATTENTION, "hidden_size": NARROW, "tie_word_embeddings": True}
    text |= {"num_hidden_layers": 2, "layer_types": PAIR, "sliding_window": window}
    context = transformers.AutoConfig.from_pretrained(target).max_position_embeddings
    text["max_position_embeddings"] = context
    config = transformers.Gemma4AssistantConfig(
        text_config=text,
        backbone_hidden_size=tiny.WIDTH,
        use_ordered_embeddings=centroids,
        num_centroids=CENTROIDS,
        centroid_intermediate_top_k=CENTROIDS // 2,
    )
    transformers.Gemma4AssistantForCausalLM(config).save_pretrained(folder)
    head = load_file(target / "model.safetensors")["lm_head.weight"]
    narrowing = torch.eye(NARROW, tiny.WIDTH)

    def change(weights):
        _soften(weights, 0.5)
        weights["pre_projection.weight"] = torch.cat([narrowing, 0.5 * narrowing.flip(1)], dim=1)
        weights["post_projection.weight"] = narrowing.T.contiguous()
        weights["model.embed_tokens.weight"] = head @ narrowing.T  # it serves only as the head
        if centroids:
            groups = weights["model.embed_tokens.weight"].view(CENTROIDS, -1, NARROW)
            weights["masked_embedding.centroids.weight"] = groups.mean(1)
            weights["masked_embedding.token_ordering"] = torch.arange(tiny.VOCABULARY)

    families.edit(folder, change)
    return folder


NEEDS_VISION = not since("1.0.1")


class Models(fleet.Models):
    """They are launched as SGLang's recipe does it, with NEXTN."""

    def __init__(self, folder, centroids=False, vision=NEEDS_VISION, **shape):
        """Before 1.0.1 SGLang cannot read the config of a Gemma 4 that has text alone."""
        target = write_target(folder / "target", **shape)
        self.served = write_with_vision(folder / "with-vision", target) if vision else target
        window = shape.get("sliding_window", WINDOW)
        super().__init__(target, write_assistant(folder / "assistant", target, centroids, window))

    def flags(self, *args, **kwargs):
        flags, variables = super().flags(*args, **kwargs)
        swaps = {"EAGLE3": "NEXTN", self.target: self.served}
        return [swaps.get(flag, flag) for flag in flags], variables

    def last_state(self, tokens):
        with torch.no_grad():
            return self.model.model(torch.tensor([tokens])).last_hidden_state[0, -1]


class Proposal(NamedTuple):
    length: int  # of the text that the target has seen
    state: np.ndarray  # that the assistant starts from
    nodes: list[int]


def watch(probe):
    """Each step of a `Run` then has `proposals`, by request id."""
    drafter, proposals = probe.scheduler.draft_worker.draft_worker, {}

    def draft(stock, batch):
        states, lens = batch.spec_info.hidden_states.clone(), batch.seq_lens.tolist()
        verify = stock(batch)
        nodes = verify.draft_token.view(len(lens), -1).tolist()
        for req, *proposal in zip(batch.reqs, lens, states.numpy(), nodes, strict=True):
            proposals[req.rid] = Proposal(*proposal)
        return verify

    def run(stock, *args, **kwargs):
        proposals.clear()
        count = len(probe.steps)
        result = stock(*args, **kwargs)
        if len(probe.steps) > count:
            probe.steps[-1]["proposals"] = dict(proposals)
        return result

    wrap(drafter, "draft", draft)
    wrap(probe.scheduler, "run_batch", run)


def lose_states(probe, lose):
    """A fault: off steps leave zeros in place of the target's state."""
    assistant = probe.attached.driver.draft

    def after_decode(stock, batch, result):
        stock(batch, result)
        result.next_draft_input.hidden_states.zero_()

    if lose:
        wrap(assistant, "after_decode", after_decode)
    else:
        del assistant.after_decode


def graph_sizes(probe):
    """The batch sizes of the assistant's graphs, by depth."""
    driver, sizes = probe.attached.driver, {}
    for depth in probe.attached.budget.plan.widths.keys() - {0}:
        with driver.depths.at(depth):
            sizes[depth] = driver.draft.worker.cuda_graph_runner.capture_bs
    return sizes
