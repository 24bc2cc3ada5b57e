"""Trees as operators have them: edited, patched by an older specdial, reinstalled, or nightly."""

import json
import shutil
import zipfile
from pathlib import Path

import pytest

import support
from specdial.cli import main
from specdial.errors import SpecdialError
from specdial.patching.patcher import require_applied
from specdial.patching.series import ROOT, Series, fingerprint
from specdial.patching.tree import RECORD, Tree
from support import HAS_V1, NEWEST, OLDEST, RELEASE
from support.trees import PATCHED, SERIES, contents, nightly, pristine

SCHEDULER = "srt/managers/scheduler.py"
# A record of format 1, as the first release of specdial writes it, for a patch that none has now.
OLDER_RECORD = {
    "format": 1,
    "release": RELEASE,
    "untested": False,
    "patches": {
        "old.patch": "--- a/sglang/srt/old.py\n+++ b/sglang/srt/old.py\n"
        "@@ -1,2 +1,3 @@\n one\n+import specdial.old\n two\n"
    },
}


def edit(tree):
    """In every patched file, at both ends and in the middle, and in a file that is not patched."""
    for path in PATCHED:
        text = (tree / path).read_text()
        text = text.replace("\nimport logging\n", "\nimport logging\nimport this_is_mine\n")
        (tree / path).write_text(f"# Ours, with specdial on top.\n{text}\nMINE = 1")
    (tree / "srt/all_reduce_utils.py").write_text("SIZES = {12: {2: 64 << 20}}\n")


def test_unrelated_edits_survive_apply_and_revert(tree, patch):
    edit(tree)
    edited = contents(tree)
    assert f"SGLang {RELEASE}." in patch()
    assert all((tree / path).read_text().endswith("MINE = 1") for path in PATCHED)
    patch("--revert")
    assert contents(tree) == edited


def test_edits_made_after_patching_survive_too(tree, patch, tmp_path_factory):
    patch()
    edit(tree)
    patch("--check")
    patch("--revert")
    expected = pristine(tmp_path_factory.mktemp("expected"))
    edit(expected)
    assert contents(tree) == contents(expected)


@pytest.mark.parametrize("flags", [[], ["--revert"]])
def test_an_older_specdials_patches_are_taken_out(tree, patch, flags):
    (tree / "srt/old.py").write_text("one\nimport specdial.old\ntwo\n")
    (tree / RECORD).write_text(json.dumps(OLDER_RECORD))
    patch("--check", status=1)
    patch(*flags)
    assert (tree / "srt/old.py").read_text() == "one\ntwo\n"
    patch("--check", status=len(flags))


def patch_as_the_first_release_did(tree):
    listing = Path(support.__file__).with_name("first-release-hunks.json")
    hunks = {fingerprint(b"\n".join(hunk.after)): hunk for hunk in (*SERIES.hunks, *SERIES.retired)}
    if RELEASE not in (digests := json.loads(listing.read_text())):
        pytest.skip("the first release of specdial had no series for this one")
    for digest in digests[RELEASE].split():
        assert digest in hunks, "a released hunk was changed: keep its old text in retired.diff"
        file = tree / hunks[digest].path
        file.write_bytes(hunks[digest].apply(file.read_bytes()))


@pytest.mark.parametrize("flags", [[], ["--revert"]])
def test_the_first_releases_patches_are_taken_out_without_their_record(tree, patch, flags):
    patch(*flags)
    wanted = contents(tree)
    patch("--revert")
    patch_as_the_first_release_did(tree)
    patch(*flags)
    assert contents(tree) == wanted


def test_a_server_says_that_an_upgrade_needs_the_patches_again(tree):
    patch_as_the_first_release_did(tree)
    (tree / RECORD).write_text(json.dumps(OLDER_RECORD))
    with pytest.raises(SpecdialError, match=r"another version of specdial.*apply-patches"):
        require_applied(Tree(tree), RELEASE)


def test_sglang_reinstalled_over_a_patched_tree(tree, patch):
    original = contents(tree)
    patch()
    applied = contents(tree)
    for path, content in original.items():
        (tree / path).write_bytes(content)
    patch("--check", status=1)
    patch()
    assert contents(tree) == applied


def test_a_patched_checkout_without_its_record(tree, patch):
    original = contents(tree)
    patch()
    (tree / RECORD).unlink()
    patch("--check")
    patch("--revert")
    assert contents(tree) == original


def test_the_version_string_does_not_choose_the_series(tree, patch):
    (tree / "_version.py").write_text("__version__ = version = '9.9.9'\n")
    assert f"SGLang {RELEASE}." in patch()


def test_a_nightly_needs_allow_untested(tree, patch):
    nightly(tree)
    assert "--allow-untested" in patch(status=1)
    assert f"SGLang {RELEASE} (untested on this tree)" in patch("--allow-untested")
    patch("--check")


@pytest.mark.parametrize(
    ("new", "complaint"),
    [
        (
            "def run_batch(self, first,",
            "Scheduler.run_batch takes first where specdial passes batch",
        ),
        ("def run_step(", "Scheduler.run_batch is gone"),
    ],
)
def test_a_changed_hook_is_refused_by_name(tree, patch, capsys, new, complaint):
    nightly(tree)
    file = tree / SCHEDULER
    file.write_text(file.read_text().replace("def run_batch(", new))
    before = contents(tree)
    assert complaint in patch("--allow-untested", status=1)
    assert contents(tree) == before
    assert main(["drift", str(tree)]) == 1
    assert f"core: {SCHEDULER}: {complaint}" in capsys.readouterr().out


def test_drift_reads_a_wheel(tree, tmp_path, capsys):
    with zipfile.ZipFile(tmp_path / "sglang.whl", "w") as wheel:
        for path, content in contents(tree).items():
            wheel.writestr(f"sglang/{path}", content)
    assert main(["drift", "--table", str(tmp_path / "sglang.whl")]) == 0
    assert (
        f"| {RELEASE} | 0 of {len(SERIES.fingerprints)} | 0 | 0 | supported |"
        in capsys.readouterr().out
    )
    other = NEWEST if HAS_V1 else OLDEST
    assert main(["drift", "--series", other, str(tmp_path / "sglang.whl")]) == 1


def test_refresh_regenerates_the_series_and_takes_in_a_new_edit(tree, patch, tmp_path_factory):
    released, root = (
        pristine(tmp_path_factory.mktemp("released")),
        tmp_path_factory.mktemp("patches"),
    )
    copy = shutil.copytree(ROOT, root, dirs_exist_ok=True) / SERIES.folder.name
    refresh = [
        "refresh-patches",
        RELEASE,
        f"--pristine={released}",
        f"--edited={tree}",
        f"--patches={root}",
    ]
    patch()
    assert main(refresh) == 0
    assert contents(copy) == contents(SERIES.folder)

    file = tree / "srt/managers/tp_worker.py"
    file.write_text(
        file.read_text().replace("\nimport logging\n", "\nimport logging  # specdial\n")
    )
    assert main(refresh) == 1
    assert main([*refresh, "--new", "more.patch"]) == 0
    (hunk,) = set(Series(copy).hunks) - set(SERIES.hunks)
    assert hunk.apply((released / hunk.path).read_bytes()) == file.read_bytes()
