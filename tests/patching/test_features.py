"""A missing need or a conflicting patch costs only its feature."""

import json

import pytest

from specdial.catalog import features
from specdial.catalog.supported import RELEASES, feature_table
from specdial.cli import main
from specdial.errors import SpecdialError
from specdial.patching import diff, fit
from specdial.patching.patcher import require_applied
from specdial.patching.series import shipped
from specdial.patching.tree import RECORD, Tree
from specdial.tools.doctor import checks, text
from support import RELEASE, REPO
from support.trees import SERIES, conflict_with, contents, nightly, rename

pytestmark = pytest.mark.once

VARIABLE = "SGLANG_SCHEDULER_SKIP_ALL_GATHER"


def lost(tree):
    lacking = require_applied(Tree(tree), RELEASE)
    return {name: lacking[name] for name in lacking.keys() - RELEASES[RELEASE].lacking}


def call_it(tree, version):
    (tree / "_version.py").write_text(f"__version__ = version = '{version}'\n")


@pytest.mark.parametrize(
    ("name", "feature"), [("_prepare_draft_tokens", "ngram"), ("topk_index", "eagle")]
)
def test_a_missing_need_costs_its_feature(tree, patch, capsys, name, feature):
    nightly(tree)
    rename(tree, name)
    output, label = patch("--allow-untested"), features.FEATURES[feature].label
    (has,) = (line for line in output.splitlines() if line.startswith("Has: "))
    assert "weight updates" in has and label not in has
    assert f"Lacks: {label} (srt/" in output and f".{name} is gone" in output
    assert list(lost(tree)) == [feature]
    assert main(["drift", str(tree)]) == 1
    rows = capsys.readouterr().out.splitlines()
    assert next(row for row in rows if row.startswith("| ") and label in row).endswith("| none |")


def test_a_conflicting_patch_is_left_out_whole_and_costs_its_feature(tree, patch):
    path = conflict_with(tree, "fix-triton-window.patch")
    before = contents(tree)
    assert f"Lacks: sliding windows ({path}: the lines" in patch()
    assert "fix-triton-window.patch cannot fit" in patch("--check", status=1)
    record = json.loads((tree / RECORD).read_text())
    assert list(record["left_out"]) == ["fix-triton-window.patch"]
    for hunk in diff.parse(SERIES.patches["fix-triton-window.patch"]):
        assert (tree / hunk.path).read_bytes() == before[hunk.path]
    assert list(lost(tree)) == ["windows"]
    (tree / RECORD).unlink()
    assert list(lost(tree)) == ["windows"]
    patch("--revert")
    assert contents(tree) == before


def test_a_patch_that_would_fit_is_never_taken_for_left_out(tree, patch):
    (hunk, *_) = diff.parse(SERIES.patches["fix-ollama-streams.patch"])
    released = (tree / hunk.path).read_bytes()
    conflict_with(tree, "fix-ollama-streams.patch")
    patch()
    (tree / hunk.path).write_bytes(released)
    with pytest.raises(SpecdialError, match=f"half-patched.*{hunk.path} lacks a patch"):
        lost(tree)


@pytest.mark.parametrize("name", ["CaptureHiddenMode", "enable_multi_layer_eagle", VARIABLE])
@pytest.mark.parametrize("flags", [[], ["--allow-untested"]])
def test_a_tree_that_cannot_work_is_told_so_in_two_lines(tree, patch, name, flags):
    nightly(tree)
    rename(tree, name)
    call_it(tree, "9.0.0")
    before = contents(tree)
    first, second = patch(*flags, status=1).splitlines()
    assert "cannot work on SGLang 9.0.0" in first
    assert name in first or "have been changed" in first
    assert second.startswith(f"Install {RELEASE}, the nearest")
    assert contents(tree) == before


def test_an_older_tree_may_lack_a_setting_that_is_refused(tree, patch):
    rename(tree, VARIABLE)
    nightly(tree)
    call_it(tree, "0.4.0")
    assert f"Warning: srt/environ.py: Envs.{VARIABLE} is gone" in patch("--allow-untested")
    assert lost(tree) == {}


def test_a_server_notices_a_rename_that_came_after_the_patches(tree, patch):
    patch()
    assert lost(tree) == {}
    rename(tree, "_prepare_draft_tokens")
    assert list(lost(tree)) == ["ngram"]
    rename(tree, VARIABLE)
    with pytest.raises(SpecdialError, match=f"{VARIABLE} is gone"):
        lost(tree)


def test_a_series_further_away_is_not_taken_for_having_fewer_problems(tree, patch, monkeypatch):
    """It might lack a mend, or a refusal, that this tree needs."""
    nightly(tree)
    lenient = [each for each in shipped() if each.release != RELEASE]
    for each in lenient:
        vars(each).update(needs=[], patches={})
    monkeypatch.setattr(fit, "shipped", lambda: [*lenient, SERIES])
    rename(tree, VARIABLE)
    assert f"{VARIABLE} is gone" in patch("--allow-untested", status=1)


def test_the_table_joins_features_and_releases():
    lacks = {
        "1": ["ngram", "cpu"],
        "2": [],
        "3": ["ngram", "cpu"],
        "4": ["dflash"],
        "5": ["dflash"],
    }
    rows = {versions: labels for labels, versions in features.table(lacks)}
    assert rows.pop("1 to 5").startswith("EAGLE, MTP and draft models; EAGLE-3; Gemma's MTP")
    assert rows == {"2, 4, 5": "n-gram; the CPU back end", "1 to 3": "DFlash"}


def test_drift_doctor_and_the_docs_show_one_table(capsys):
    assert main(["drift"]) == 0
    table = capsys.readouterr().out
    assert table in (REPO / "docs/install.md").read_text(), "Paste `specdial drift` there."
    report = " ".join(text.of(checks.new_report() | {"ok": True}, with_flags=False).split())
    for labels, versions in feature_table():
        assert f"| {labels} | {versions} |" in table
        assert f"{versions}: {labels}" in report
