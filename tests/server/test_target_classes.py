"""What is read from the source of a target's class must hold for the class that SGLang imports."""

import json
import os
import subprocess
import sys

import pytest

from specdial.drafts import classes
from specdial.drafts.rules.target_class import SHARES_EMBEDDING, TAPS_LAYERS
from specdial.tools.gpucheck import tiny as tiny_files
from support import RELEASE, fleet
from support.trees import INSTALLED

METHODS = [SHARES_EMBEDDING, TAPS_LAYERS]
LIST_METHODS = """
import json, sys
from sglang.srt.models.registry import ModelRegistry

models = ModelRegistry.models.items()
print(json.dumps({name: [m for m in sys.argv[1:] if hasattr(c, m)] for name, c in models}))
"""


def doctor(tiny, folder, architecture, *flags, **options):
    config = {"architectures": [architecture], "sliding_window": 4096}
    target = tiny_files.write_target(folder / "target", **config)
    return fleet.Models(target, tiny.draft).doctor("chain", *flags, **options)


@pytest.mark.full
def test_no_class_is_said_to_lack_a_method_that_it_has():
    command = [sys.executable, "-c", LIST_METHODS, *METHODS]
    output = subprocess.check_output(command, env={**os.environ, "SPECDIAL_CPU": "1"}, text=True)
    present = json.loads(output.splitlines()[-1])
    absent = {name: classes.lacking(INSTALLED, name, METHODS) for name in present}
    assert [name for name in present if set(present[name]) & set(absent[name])] == []
    assert present["LlamaForCausalLM"] == absent["GPT2LMHeadModel"] == METHODS
    # A class whose module fails to import is replaced by this one, so it must be no better.
    assert present["TransformersForCausalLM"] == []


def test_doctor_knows_whether_gemma_3_takes_an_eagle3_draft(tiny, tmp_path):
    report = doctor(tiny, tmp_path, "Gemma3ForCausalLM")
    if RELEASE == "0.5.9":
        (reason,) = report["refused"]
        assert f"Gemma3ForCausalLM lacks {SHARES_EMBEDDING} and {TAPS_LAYERS}" in reason
    else:
        assert report["refused"] == []


@pytest.mark.parametrize(
    ("flags", "refused"), [([], True), (["--model-impl", "transformers"], False)]
)
def test_only_sglangs_own_class_is_judged(tiny, tmp_path, flags, refused):
    report = doctor(tiny, tmp_path, "GraniteForCausalLM", *flags, threshold=None)
    assert [f["code"] for f in report["draft_findings"]] == ["target-class"] * refused
    assert report["ok"] != refused
