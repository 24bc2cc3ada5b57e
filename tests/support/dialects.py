"""Rewrites a sound EAGLE-3 draft as other tools would export it, or with one fault in it."""

import json
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file

from support import RELEASE

TAP_IDS = "eagle_aux_hidden_state_layer_ids"


class Checkpoint:
    def __init__(self, folder, target):
        """`target` is the folder of the model that it drafts for."""
        self.config = json.loads((folder / "config.json").read_text())
        self.tensors = load_file(folder / "model.safetensors")
        self.target = target
        layers = json.loads((target / "config.json").read_text())["num_hidden_layers"]
        self.boundaries = [2, layers // 2, layers - 3]
        self.outputs = [tap - 1 for tap in self.boundaries]
        self.files, self.encoding = "safetensors", "utf-8"

    @property
    def ids(self):
        return self.tensors["d2t"] + torch.arange(len(self.tensors["d2t"]))

    def embedding(self):
        return load_file(self.target / "model.safetensors")["model.embed_tokens.weight"]

    def set(self, **config):
        self.config.update(config)
        return self

    def put(self, tensors):
        self.tensors.update(tensors)
        return self

    def drop(self, *names):
        for name in names:
            del (self.tensors if name in self.tensors else self.config)[name]
        return self

    def rename(self, old, new):
        self.tensors = {name.replace(old, new, 1): t for name, t in self.tensors.items()}
        return self

    def saved_as(self, files="safetensors", encoding="utf-8"):
        self.files, self.encoding = files, encoding
        return self

    def write(self, folder):
        folder.mkdir(parents=True)
        (folder / "config.json").write_text(json.dumps(self.config), encoding=self.encoding)
        tensors = {name: tensor.contiguous().clone() for name, tensor in self.tensors.items()}
        if self.files == "safetensors":
            save_file(tensors, folder / "model.safetensors")
        elif self.files == "shards":
            shards = {name: f"model-{n % 2 + 1}-of-2.safetensors" for n, name in enumerate(tensors)}
            for file in set(shards.values()):
                save_file(
                    {name: tensors[name] for name in shards if shards[name] == file}, folder / file
                )
            (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
        else:
            zipped = self.files == "bin"
            torch.save(tensors, folder / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
        return folder


def official(draft):
    draft.set(architectures=["LlamaForCausalLM"], max_position_embeddings=256)
    return draft.saved_as("bin")


def specforge(draft):
    draft.set(eagle_config={TAP_IDS: draft.outputs}, model_type="qwen2")
    return draft.put({"embed_tokens.weight": draft.embedding()})


def speculators(draft, **more):
    outer = ("draft_vocab_size", "torch_dtype")
    layer = {k: v for k, v in draft.config.items() if k not in ("architectures", *outer)}
    proposal = {"proposal_type": "greedy", "speculative_tokens": 5}
    draft.config = {
        **{key: draft.config[key] for key in outer},
        "architectures": ["Eagle3Speculator"],
        "auto_map": {"": "eagle3.Eagle3SpeculatorConfig"},
        "speculators_model_type": "eagle3",
        "speculators_config": {"algorithm": "eagle3", "proposal_methods": [proposal]},
        "transformer_layer_config": layer,
        "target_hidden_size": None,
        "norm_before_residual": False,
        TAP_IDS: draft.boundaries,
        **more,
    }
    draft.tensors.setdefault("embed_tokens.weight", draft.embedding())
    return draft.rename("midlayer", "layers.0")


def modelopt(draft):
    draft.set(eagle_config={TAP_IDS: draft.outputs, "use_aux_hidden_state": True})
    return draft.rename("midlayer", "layers.0").drop("t2d")


def angelslim(draft):
    draft.set(architectures=["Eagle3LlamaForCausalLM"], tie_word_embeddings=True)
    return draft.set(aux_hidden_states_layer_ids=draft.outputs)


def torchspec(draft):
    draft.set(_torchspec_version="0.1.0", eagle_config={TAP_IDS: draft.outputs})
    return draft.drop("draft_vocab_size")


def rope_parameters(draft):
    rope = {"rope_type": "default", "rope_theta": draft.config["rope_theta"]}
    return draft.drop("rope_theta").set(rope_parameters=rope)


def own_embedding(draft):
    """The same draft, with the columns of its embedding and of all that reads them reversed."""
    width, tensors = draft.config["hidden_size"], draft.tensors
    tensors["midlayer.input_layernorm.weight"] = tensors["midlayer.input_layernorm.weight"].flip(0)
    for name in (f"midlayer.self_attn.{part}_proj.weight" for part in "qkv"):
        tensors[name] = torch.cat([tensors[name][:, :width].flip(1), tensors[name][:, width:]], 1)
    return draft.put({"embed_tokens.weight": draft.embedding().flip(1)})


def fused(draft):
    for whole, parts in (("self_attn.qkv", ["q", "k", "v"]), ("mlp.gate_up", ["gate", "up"])):
        block = whole.partition(".")[0]
        rows = [draft.tensors.pop(f"midlayer.{block}.{part}_proj.weight") for part in parts]
        draft.put({f"midlayer.{whole}_proj.weight": torch.cat(rows)})
    return draft


def prefixed(draft, prefix, but=()):
    draft.tensors = {prefix * (name not in but) + name: t for name, t in draft.tensors.items()}
    return draft


class Case(NamedTuple):
    rewrite: object
    findings: dict  # severity by code
    on_0_5_9: dict | None = None  # if they differ

    def expected(self, release=RELEASE):
        return self.on_0_5_9 if release == "0.5.9" and self.on_0_5_9 else self.findings


LAYER_NAME = {"layer-name": "silent"}
SPECULATORS = {"speculators-config": "crash", "target-hidden-size": "crash"}
DIALECTS = {
    "official": Case(official, {"architecture": "crash", "context-length": "crash"}),
    "SpecForge": Case(specforge, {}),
    "speculators": Case(speculators, SPECULATORS, SPECULATORS | LAYER_NAME),
    "ModelOpt": Case(modelopt, {}, LAYER_NAME),
    "AngelSlim": Case(angelslim, {"architecture": "crash", "head-tied": "silent"}),
    "TorchSpec": Case(torchspec, {"draft-vocab-size": "crash"}),
}
# Each of these is still the same draft. They assume that its base is not 10000, that its heads
# are not hidden_size / heads wide, and that its last token is near the end of the vocabulary.
FAULTS = {
    "shards": Case(lambda d: d.saved_as("shards"), {}),
    "bin": Case(lambda d: d.saved_as("bin"), {}),
    "legacy bin": Case(lambda d: d.saved_as("legacy"), {}),
    "fused projections": Case(fused, {}),
    "model prefix": Case(lambda d: prefixed(d, "model.", but=["lm_head.weight"]), {}),
    "int32 d2t": Case(lambda d: d.put({"d2t": d.tensors["d2t"].int()}), {}),
    "default taps at the top": Case(lambda d: d.set(**{TAP_IDS: d.boundaries}), {}),
    "byte-order mark": Case(
        lambda d: d.saved_as(encoding="utf-8-sig"), {"config-encoding": "crash"}
    ),
    "no model_type": Case(lambda d: d.drop("model_type"), {"model-type": "crash"}),
    "base architecture": Case(
        lambda d: d.set(architectures=["LlamaForCausalLM"]), {"architecture": "crash"}
    ),
    "layers.0": Case(lambda d: d.rename("midlayer", "layers.0"), {}, LAYER_NAME),
    "model.lm_head": Case(lambda d: prefixed(d, "model."), {"tensor-name": "silent"}),
    "other prefix": Case(lambda d: prefixed(d, "draft_model."), {"tensor-name": "silent"}),
    "no draft_vocab_size": Case(
        lambda d: d.drop("draft_vocab_size"), {"draft-vocab-size": "crash"}
    ),
    "null draft_vocab_size": Case(
        lambda d: d.set(draft_vocab_size=None), {"head-replaced": "crash"}
    ),
    "wrong draft_vocab_size": Case(
        lambda d: d.set(draft_vocab_size=64), {"draft-vocab-size": "crash"}
    ),
    "tied": Case(lambda d: d.set(tie_word_embeddings=True), {"head-tied": "silent"}),
    "no d2t": Case(lambda d: d.drop("d2t"), {"d2t-missing": "silent"}),
    "absolute d2t": Case(lambda d: d.put({"d2t": d.ids}), {"d2t-absolute": "crash"}),
    "absolute d2t, no t2d": Case(
        lambda d: d.put({"d2t": d.ids}).drop("t2d"), {"d2t-absolute": "crash"}
    ),
    "unfilled d2t": Case(lambda d: d.put({"d2t": d.ids * 0}), {"d2t-unfilled": "silent"}),
    "float d2t": Case(
        lambda d: d.put({"d2t": d.tensors["d2t"].bfloat16()}), {"d2t-type": "silent"}
    ),
    "own embedding": Case(own_embedding, {"embedding-replaced": "silent"}),
    "null target_hidden_size": Case(
        lambda d: d.set(target_hidden_size=None), {"target-hidden-size": "crash"}
    ),
    "boundaries nested": Case(
        lambda d: d.set(eagle_config={TAP_IDS: d.boundaries}), {"taps-convention": "suspect"}
    ),
    "too many layers": Case(
        lambda d: d.set(num_hidden_layers=3), {"layer-count": "silent"}, {"layer-count": "crash"}
    ),
    "short context": Case(
        lambda d: d.set(max_position_embeddings=256), {"context-length": "crash"}
    ),
    "rope_parameters": Case(rope_parameters, {}, {"rope-parameters": "silent"}),
    "no head_dim": Case(lambda d: d.drop("head_dim"), {"head-dim": "crash"}),
}
CASES = DIALECTS | FAULTS
