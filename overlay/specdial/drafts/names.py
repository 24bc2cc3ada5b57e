"""One name for each of a draft's tensors, whatever its producer called it."""

import re

_LAYER = re.compile(
    r"(?:^|\.)(?:midlayer|transformer|layers\.(\d+))\.((?:self_attn|mlp)\..+|\w+norm\.\w+)$"
)
_RENAMED = {
    "fusion_fc": "fc",
    "aux_norm_low": "fc_norm.0",
    "aux_norm_mid": "fc_norm.1",
    "aux_norm_high": "fc_norm.2",
}
_MODULES = "|".join(
    ["fc", "norm", "lm_head", "embed_tokens", "input_norm", r"fc_norm\.\d+", *_RENAMED]
)
_OUTER = re.compile(rf"(?:^|\.)(?:({_MODULES})(\.\w+)|(d2t|t2d|mask_hidden))$")


def canonical(name: str) -> str:
    """With no prefix, and with the first layer as layers.0. An unknown name stays as it is."""
    if found := _LAYER.search(name):
        return f"layers.{found[1] or 0}.{found[2]}"
    if found := _OUTER.search(name):
        return found[3] or _RENAMED.get(found[1], found[1]) + found[2]
    return name


def layer_count(names: list[str]) -> int:
    indices = (re.match(r"layers\.(\d+)\.", name) for name in names)
    return max((int(found[1]) + 1 for found in indices if found), default=0)


def listed(names: list[str], most: int = 3) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
