"""apply-patches on a copy of the installed release."""

import base64
import errno
import hashlib
import importlib.metadata
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from specdial.cli import main
from specdial.patching import transaction
from specdial.patching.tree import RECORD
from support import RELEASE, REPO
from support.trees import INSTALLED, PATCHED, SERIES, commit, contents, git, nightly, pristine

SCHEDULER = "srt/managers/scheduler.py"

KILLED_AT_SECOND_RENAME = """
import os, pathlib, signal, sys
from specdial.cli import main

parent, rename, count = os.getpid(), pathlib.Path.replace, []

def replace(*paths):
    count.append(1)
    if len(count) == 2 and os.getpid() != parent:
        for victim in sys.argv[1].split("+"):
            os.kill(parent if victim == "parent" else os.getpid(), signal.SIGKILL)
    return rename(*paths)

pathlib.Path.replace = replace
sys.exit(main(["apply-patches", "--source", sys.argv[2]]))
"""


def test_apply_check_and_revert(tree, patch):
    original = contents(tree)
    assert "not fully patched" in patch("--check", status=1)
    assert f"would patch {SCHEDULER}" in patch("--dry-run")
    assert contents(tree) == original

    assert f"has the patches for SGLang {RELEASE}." in patch()
    applied = contents(tree)
    assert sorted(path for path in original if applied[path] != original[path]) == PATCHED
    patch("--check")
    stamps = [(tree / path).stat() for path in PATCHED]
    patch()
    assert f"would revert {SCHEDULER}" in patch("--revert", "--dry-run")
    assert contents(tree) == applied
    assert [(tree / path).stat().st_ino for path in PATCHED] == [stat.st_ino for stat in stamps]

    patch("--revert")
    patch("--revert")
    assert contents(tree) == original


def test_revert_gives_back_the_bytes_of_the_published_wheel(tree):
    published = {str(file): file.hash for file in importlib.metadata.files("sglang")}
    for path in PATCHED:
        digest = hashlib.sha256((tree / path).read_bytes()).digest()
        assert (
            base64.urlsafe_b64encode(digest).decode().rstrip("=")
            == published[f"sglang/{path}"].value
        )


def test_git_applies_the_series_to_the_same_result(tree, patch, tmp_path_factory):
    other = pristine(tmp_path_factory.mktemp("other"))
    git(other.parent, "init")
    (other.parent / "all.patch").write_text("".join(SERIES.patches.values()))
    git(other.parent, "apply", "all.patch")
    patch()
    assert contents(other) == {
        path: data for path, data in contents(tree).items() if path != RECORD
    }


def test_the_series_is_small():
    ours = [text for name, text in SERIES.patches.items() if not name.startswith("fix-")]
    lines = [line for text in ours for line in text.splitlines()]
    changed = [
        line for line in lines if line[:1] in "+-" and line and line[:3] not in ("+++", "---")
    ]
    assert 0 < len(changed) < 150


@pytest.mark.parametrize("inside", ["python", "venv/lib/site-packages"])
def test_a_checkout_or_an_enclosing_repository(patch, tmp_path_factory, inside):
    repository = tmp_path_factory.mktemp("a repository")
    pristine(repository / inside)
    commit(repository)
    source = repository if inside == "python" else repository / inside
    patch(source=source)
    assert git(repository, "diff", "--name-only").split() == [
        f"{inside}/sglang/{p}" for p in PATCHED
    ]
    patch("--revert", source=source)
    assert git(repository, "status", "--porcelain") == ""


def test_hard_links_modes_and_line_endings_are_kept(tree, patch, tmp_path_factory):
    file, link = tree / SCHEDULER, tmp_path_factory.mktemp("cache") / "scheduler.py"
    file.write_bytes(file.read_bytes().replace(b"\n", b"\r\n"))
    file.chmod(0o750)
    link.hardlink_to(file)
    original = link.read_bytes()
    patch()
    assert link.read_bytes() == original != file.read_bytes()
    assert file.read_bytes().count(b"\n") == file.read_bytes().count(b"\r\n")
    assert file.stat().st_mode & 0o777 == 0o750
    patch("--revert")
    assert file.read_bytes() == original


def conflicting_edit(tree):
    hunk = next(hunk for hunk in SERIES.hunks if hunk.path == SCHEDULER)
    block = b"\n".join(hunk.before)
    file = tree / SCHEDULER
    file.write_bytes(file.read_bytes().replace(block, block.replace(b"\n", b"  # mine\n")))


def symbolic_link(tree):
    (tree / SCHEDULER).rename(tree / "elsewhere.py")
    (tree / SCHEDULER).symlink_to(tree / "elsewhere.py")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (conflicting_edit, [SCHEDULER, "have been changed", "Undo those edits"]),
        (
            lambda tree: (tree / SCHEDULER).chmod(0o444),
            [SCHEDULER, "read-only", "Make it writable"],
        ),
        (lambda tree: (tree / "srt/managers").chmod(0o555), ["srt/managers is read-only"]),
        (symbolic_link, [SCHEDULER, "symbolic link"]),
        (nightly, ["not a release that specdial supports", "srt/managers/", f"install {RELEASE}"]),
        (lambda tree: (tree / RECORD).write_text("{"), [RECORD, "Delete it"]),
        (lambda tree: (tree / RECORD).write_text('{"format": 99}'), ["Upgrade specdial"]),
    ],
)
def test_a_refusal_names_the_file_and_the_way_out(tree, patch, change, words):
    change(tree)
    before = contents(tree)
    output = patch(status=1)
    assert [word for word in words if word not in output] == []
    assert contents(tree) == before


def test_an_edit_inside_a_patch_is_never_lost(tree, patch):
    patch()
    file = tree / SCHEDULER
    file.write_text(file.read_text().replace("self.specdial.attach()", "self.specdial.attach(1)"))
    before = contents(tree)
    for flags in ([], ["--revert"], ["--check"]):
        assert f"{SCHEDULER}: specdial's lines" in patch(*flags, status=1)
    assert contents(tree) == before


@pytest.mark.parametrize("victim", ["parent", "writer", "parent+writer"])
def test_killed_half_way(tree, patch, victim):
    original = contents(tree)
    command = [sys.executable, "-c", KILLED_AT_SECOND_RENAME, victim, tree]
    killed = subprocess.run(command, capture_output=True, text=True)
    assert killed.returncode == (1 if victim == "writer" else -signal.SIGKILL)
    if victim == "parent":
        patch("--check")
    elif victim == "writer":
        assert contents(tree) == original
    else:
        patch("--check", status=1)
    patch("--revert")
    assert contents(tree) == original


def test_a_full_disk_changes_nothing(tree, patch, monkeypatch):
    original, stage = contents(tree), transaction._stage

    def fill_up(path, content):
        stage(path, content)
        if path.name == "scheduler.py":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path))

    monkeypatch.setattr(transaction, "_stage", fill_up)
    assert "No space left" in patch(status=1)
    assert contents(tree) == original


def test_the_script_needs_only_a_bare_python(tmp_path):
    def script(*flags):
        command = [sys.executable, "-S", REPO / "scripts/apply-patches", *flags]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    assert str(INSTALLED) in script("--check", "--python", sys.executable).stdout
    assert "Cannot run /no/python" in script("--python", "/no/python").stderr
    assert "holds no SGLang" in script("--source", Path()).stderr


def test_a_python_that_lacks_specdial_gets_a_warning(tree, tmp_path, monkeypatch, capsys):
    python = tmp_path / "bare python"
    python.write_text(f'#!/bin/sh\nexec "{sys.executable}" -S "$@"\n')
    python.chmod(0o755)

    def warning(*folders):
        monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, folders)))
        assert main(["apply-patches", "--python", str(python)]) == 0
        return capsys.readouterr().err

    assert f"run `'{python}' -m pip install .`" in warning(tree.parent)
    assert (tree / RECORD).exists()
    assert warning(tree.parent, REPO / "overlay") == ""
