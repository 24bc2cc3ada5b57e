import json

import numpy as np
from safetensors import safe_open

from specdial_dev.smol import DRAFT


def test_the_draft_has_the_official_layout_and_is_small():
    config, path = json.loads((DRAFT / "config.json").read_text()), DRAFT / "model.safetensors"
    assert path.stat().st_size < 16_000_000
    with safe_open(path, "numpy") as weights:
        names, d2t, t2d = weights.keys(), weights.get_tensor("d2t"), weights.get_tensor("t2d")
    assert {name.split(".")[0] for name in names} == {
        "midlayer",
        "fc",
        "norm",
        "lm_head",
        "d2t",
        "t2d",
    }
    assert len(d2t) == config["draft_vocab_size"] < config["vocab_size"] == len(t2d)
    assert np.array_equal(d2t + np.arange(len(d2t)), np.flatnonzero(t2d))
