"""Fetches whole replies from any route, and says where two of them differ."""

import base64
import json
import math
import re

import numpy as np
import requests
import torch

from specdial.tools.gpucheck import tiny
from support import families, fleet

# Names, times, and the figures of speculation itself, which a plain server does not have.
VOLATILE = re.compile(
    r"(.*_)?(id|ts|time|latency|duration|throughput)|created|.*_at|sequence_number|spec_.*"
    r"|cached_tokens.*|cache_read_input_tokens"  # EAGLE's cache holds one token less of a text
)
KEPT = re.compile(r"(.*_)?token_id")
# In a stream of OpenAI's kind each event has a piece of these.
PIECES = {"text", "content", "delta", "response", "tokens", "token_logprobs", "top_logprobs"}
PIECES |= {"text_offset"}


def models_with_experts(folder):
    """The tiny target with two of four experts in each layer, so the tiny drafts still fit it."""
    taps = {"eagle_aux_hidden_state_layer_ids": [0, 1, 2]}
    target = tiny.write_target(folder / "target", num_hidden_layers=4, model_type="qwen3")
    tiny.write_target(folder / "small", num_hidden_layers=2)
    models = fleet.Models(target, tiny.write_draft(folder / "draft", eagle_config=taps))

    def split(weights):
        generator = torch.Generator().manual_seed(0)
        for name in [name for name in weights if ".mlp." in name]:
            layer, _, part = name.partition(".mlp.")
            for index, piece in enumerate(weights.pop(name).chunk(4, int("down" in part))):
                weights[f"{layer}.mlp.experts.{index}.{part}"] = piece.contiguous()
            weights[f"{layer}.mlp.gate.weight"] = torch.randn(4, tiny.WIDTH, generator=generator)

    kind = {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"]}
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": tiny.WIDTH // 2}
    families.edit(models.target, split, **kind, **sizes, norm_topk_prob=True)
    return models


def fetch(server, path, body, headers=None):
    """The status and the reply. How a stream is cut into events depends on what was accepted."""
    with requests.Session() as session:
        session.trust_env = False
        answer = session.post(server.url + path, json=body, headers=headers, timeout=server.timeout)
    if not (answer.ok and body.get("stream")):
        is_json = "json" in answer.headers.get("Content-Type", "")
        return answer.status_code, answer.json() if is_json else answer.text
    lines = (line.removeprefix("data: ") for line in answer.text.split("\n"))
    events = [json.loads(line) for line in lines if line.startswith("{")]
    if path == "/generate":  # each event repeats the earlier ones
        return answer.status_code, events[-1]
    whole = {}
    for event in events:
        whole = _joined(whole, {event.get("type", ""): event})
    return answer.status_code, whole


def _joined(old, new, key=None):
    if old is None or new is None:
        return new if old is None else old
    if isinstance(new, dict):
        return {name: _joined(old.get(name), new.get(name), name) for name in {**old, **new}}
    if key == "choices":
        return [_joined(*old, *new)] if old and new else old or new
    return old + new if key in PIECES else new


def _decoded(value, key):
    floats = isinstance(value, str) and re.search(r"(val|logprobs)(_flat)?_b64$", key)
    return np.frombuffer(base64.b64decode(value), np.float32).tolist() if floats else value


def _lasting(reply):
    """Without what is empty, since the figures of speculation bring their own containers."""
    kept = {
        key: _lasting(value) if isinstance(value, dict) else _decoded(value, key)
        for key, value in reply.items()
        if KEPT.fullmatch(key) or not VOLATILE.fullmatch(key)
    }
    return {key: value for key, value in kept.items() if value not in (None, {})}


def differences(ours, theirs, place=""):
    """Numbers may differ by rounding."""
    if isinstance(ours, dict) and isinstance(theirs, dict):
        ours, theirs = _lasting(ours), _lasting(theirs)
        for key in sorted({*ours, *theirs}):
            yield from differences(ours.get(key), theirs.get(key), f"{place}.{key}")
    elif isinstance(ours, list | tuple) and isinstance(theirs, list | tuple):
        if len(ours) != len(theirs):
            yield f"{place} has {len(ours)} entries, not {len(theirs)}"
        else:
            for index, pair in enumerate(zip(ours, theirs, strict=True)):
                yield from differences(*pair, f"{place}[{index}]")
    elif isinstance(ours, float) and isinstance(theirs, float):
        if not (math.isclose(ours, theirs, abs_tol=1e-3) or np.isnan([ours, theirs]).all()):
            yield f"{place} is {ours}, not {theirs}"
    elif ours != theirs:
        yield f"{place} is {ours!r:.150}, not {theirs!r:.150}"
