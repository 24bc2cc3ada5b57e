"""Each commit has a later version than the one before, however its files were fetched."""

import itertools
import shutil
import subprocess
import sys

import pytest
from packaging.version import Version

from specdial import version
from specdial_dev.bundle import pack
from support import REPO, trees

NOON = 1798804800  # of 1 January 2027, in UTC


def version_in(folder):
    """On a Python with no packages."""
    code = "import sys; sys.path.insert(0, sys.argv[1]); import version; print(version.current())"
    command = [sys.executable, "-I", "-S", "-c", code, folder / "specdial"]
    return Version(subprocess.check_output(command, text=True))


@pytest.fixture
def clone(tmp_path):
    folder = tmp_path / "clone"
    (folder / "overlay/specdial").mkdir(parents=True)
    for name in (".gitattributes", ".gitignore"):
        shutil.copy(REPO / name, folder)
    # In a source archive, git has already filled in the commit.
    text = (REPO / "overlay/specdial/version.py").read_text()
    text = text.replace(version.ARCHIVED, "$Format:%ct %H$")
    (folder / "overlay/specdial/version.py").write_text(text)
    trees.git(folder, "init")
    return folder


@pytest.fixture
def commit(clone, monkeypatch):
    def run(seconds):
        monkeypatch.setenv("GIT_COMMITTER_DATE", f"{seconds} +0900")
        trees.git(clone, "add", ".")
        trees.git(clone, "commit", "--allow-empty", "-m", "A change")
        return version_in(clone / "overlay")

    return run


def test_a_later_commit_is_a_later_version_even_where_the_clock_stands_or_goes_back(clone, commit):
    first = commit(NOON)
    name = trees.git(clone, "rev-parse", "HEAD")[:7]
    assert str(first) == f"{version.RELEASE}.post20270101120000+g{name}"
    versions = [Version("0.1.0"), first, *map(commit, (NOON, NOON - 3600, NOON + 86400))]
    assert all(Version(a.public) < Version(b.public) for a, b in itertools.pairwise(versions))


def test_a_shallow_clone_and_an_archive_know_their_commit(clone, commit, tmp_path):
    commit(NOON)
    latest = commit(NOON + 60)
    trees.git(tmp_path, "clone", "--depth=1", f"file://{clone}", "shallow")
    assert version_in(tmp_path / "shallow/overlay") == latest
    trees.git(clone, "archive", "--output", tmp_path / "source.zip", "HEAD")
    shutil.unpack_archive(tmp_path / "source.zip", tmp_path / "source")
    assert str(version_in(tmp_path / "source/overlay")).startswith(f"{latest}.files")


def test_edits_that_are_not_committed_are_told_apart(clone, commit):
    versions = [commit(NOON)]
    for text in ("a = 1", "a = 2"):
        (clone / "overlay/specdial/new.py").write_text(text)
        versions.append(version_in(clone / "overlay"))
    assert len(set(versions)) == 3
    assert min(versions) == versions[0]


def test_copied_files_are_told_apart_and_borrow_no_other_projects_commit(clone, commit):
    commit(NOON)
    copy = shutil.copytree(clone / "overlay", clone / "vendor/overlay")
    before = version_in(copy)
    assert (before.public, version_in(copy)) == (version.RELEASE, before)
    (clone / "vendor/patches").mkdir()
    (clone / "vendor/patches/series").write_text("a.patch")
    assert version_in(copy) != before


def test_the_bundle_keeps_the_version_of_its_source(clone):
    pack._record_version(clone / "overlay")
    assert version_in(clone / "overlay") == Version(version.current())


def test_the_changelog_starts_with_this_release():
    lines = (REPO / "CHANGELOG.md").read_text().splitlines()
    assert next(line for line in lines if line.startswith("## ")) == f"## {version.RELEASE}"
