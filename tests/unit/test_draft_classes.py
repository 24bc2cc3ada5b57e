"""Whether a target's class can serve a draft, on toy sources.

tests/server/test_target_classes.py compares the verdicts with SGLang's real classes.
"""

import json
import sys
from types import SimpleNamespace

import pytest

from specdial import cli
from specdial.catalog.supported import LOADERS
from specdial.drafts import classes
from specdial.drafts.check import check
from specdial.drafts.review import Serving
from specdial.drafts.rules.target_class import SHARES_EMBEDDING, TAPS_LAYERS
from specdial.drafts.source import Source
from specdial.drafts.target import Target

BOTH = [SHARES_EMBEDDING, TAPS_LAYERS]
BARE = "class Toy(nn.Module):\n    pass\n"
SHARING = f"class Toy(nn.Module):\n    def {SHARES_EMBEDDING}(self): ...\n"
BASES = f"""
import torch
class Taps:
    def {TAPS_LAYERS}(self): ...
class Shares(torch.nn.Module):
    def {SHARES_EMBEDDING}(self): ...
"""


def write_package(folder, source, entry="Toy"):
    models = folder / "sglang" / "srt" / "models"
    models.mkdir(parents=True)
    (models / "bases.py").write_text(BASES)
    (models / "toy.py").write_text(f"from torch import nn\n{source}\nEntryClass = {entry}\n")
    return folder / "sglang"


@pytest.mark.parametrize(
    ("source", "missing"),
    [
        (BARE, BOTH),
        (SHARING, [TAPS_LAYERS]),
        (SHARING.replace("Toy", "Neighbour") + BARE, BOTH),
        (SHARING.replace("Toy", "Base") + "class Toy(Base): ...", [TAPS_LAYERS]),
        ("from sglang.srt.models.bases import Shares as S\nclass Toy(S): ...", [TAPS_LAYERS]),
        ("from sglang.srt.models import bases\nclass Toy(bases.Taps): ...", [SHARES_EMBEDDING]),
        ("from sglang.srt.models.bases import Shares, Taps\nclass Toy(Taps, Shares): ...", []),
        (f"class Toy:\n    {SHARES_EMBEDDING} = lambda self: None", [TAPS_LAYERS]),
        (f"class Toy:\n    def {SHARES_EMBEDDING}_for_draft(self): ...", [TAPS_LAYERS]),
        (f"class Toy:\n    def __init__(self): self.{TAPS_LAYERS} = print", [SHARES_EMBEDDING]),
        (f"{BARE}Toy.{TAPS_LAYERS} = print", [SHARES_EMBEDDING]),
    ],
)
def test_what_a_class_has_or_inherits_is_not_missed(tmp_path, source, missing):
    assert classes.lacking(write_package(tmp_path, source, "[Toy]"), "Toy", BOTH) == missing


@pytest.mark.parametrize(
    "source",
    [
        "class Toy(nn.Module):\n    def __getattr__(self, name): ...",
        "class Base:\n    def __getattr__(self, name): ...\nclass Toy(Base): ...",
        "class Toy:\n    def __new__(cls): ...",
        "class Toy:\n    def __init__(self, name): setattr(self, name, print)",
        "from elsewhere import Base\nclass Toy(Base): ...",
        "from sglang.srt.gone import Base\nclass Toy(Base): ...",
        "from .bases import Shares\nclass Toy(Shares): ...",
        "class Toy(make_base()): ...",
        "class Toy(metaclass=Meta): ...",
        f"@decorated\n{BARE}",
        "if flag:\n    class Toy: ...",
        "class Toy(Toy): ...",
        "class Toy(",
        "class Other: ...",
    ],
)
def test_when_unsure_it_says_nothing(tmp_path, source):
    assert classes.lacking(write_package(tmp_path, source), "Toy", BOTH) == []


def test_a_class_that_is_not_registered_is_left_to_transformers(tmp_path):
    assert classes.lacking(write_package(tmp_path, BARE, "Other"), "Toy", BOTH) == []


@pytest.mark.parametrize("way", [*classes.VARIABLES, *classes.PLUGIN_GROUPS, "registry", "script"])
def test_a_class_that_may_be_replaced_is_not_judged(tmp_path, monkeypatch, way):
    package = write_package(tmp_path, BARE)
    assert classes.lacking(package, "Toy", BOTH) == BOTH
    own = type("Toy", (), dict.fromkeys(BOTH))
    if way in classes.VARIABLES:
        monkeypatch.setenv(way, "mine")
    elif way in classes.PLUGIN_GROUPS:
        (tmp_path / "mine-1.dist-info").mkdir()
        (tmp_path / "mine-1.dist-info" / "entry_points.txt").write_text(f"[{way}]\nmine = a:b\n")
        monkeypatch.syspath_prepend(tmp_path)
    elif way == "registry":
        registry = SimpleNamespace(ModelRegistry=SimpleNamespace(models={"Toy": own}))
        monkeypatch.setitem(sys.modules, classes.REGISTRY, registry)
    else:
        monkeypatch.setitem(sys.modules, "sglang.srt.models.toy", SimpleNamespace(Toy=own))
    assert classes.lacking(package, "Toy", BOTH) == []


@pytest.mark.parametrize("taps", [True, False])
def test_only_a_draft_with_taps_needs_them(do, draft, tmp_path, taps):
    do.retarget(architectures=["Toy"])
    folder = draft.set(eagle_config={"use_aux_hidden_state": taps}).write(do.folder)
    serving = Serving(package=write_package(tmp_path, SHARING))
    review = check(Source(str(folder)), Target.read(str(do.target)), LOADERS["1.0.1"], serving)
    assert ("target-class" in [finding.code for finding in review.findings]) == taps


def test_check_reads_the_installed_class_and_convert_is_not_stopped(do, models, capsys):
    do.retarget(architectures=["GPT2LMHeadModel"])
    assert do.findings(models.draft) == {}  # with --release
    target = ["--target", str(do.target)]
    assert cli.main(["draft", "check", "--json", str(models.draft), *target]) == 1
    report = json.loads(capsys.readouterr().out)
    (finding,) = report["findings"]
    assert (finding["code"], finding["severity"]) == ("target-class", "crash")
    assert f"GPT2LMHeadModel lacks {SHARES_EMBEDDING} and {TAPS_LAYERS}" in finding["problem"]
    assert report["convert"] is None
    assert cli.main(["draft", "convert", str(models.draft), str(do.out), *target]) == 0
