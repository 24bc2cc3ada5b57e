"""Copies of the installed SGLang to patch."""

import functools
import importlib.util
import os
import re
import shutil
import subprocess
from pathlib import Path

from specdial.patching import diff, patcher
from specdial.patching.series import for_release
from specdial.patching.tree import RECORD, Tree
from support import RELEASE

INSTALLED = Path(importlib.util.find_spec("sglang").origin).parent
SERIES = for_release(RELEASE)
PATCHED = sorted({hunk.path for hunk in SERIES.hunks})


def pristine(folder, whole=False):
    """Puts an unpatched sglang/ in `folder`: all of it, or only the files that patching reads."""
    root = folder / "sglang"
    if whole:
        shutil.copytree(INSTALLED, root)
    else:
        for path in {*PATCHED, *SERIES.fingerprints, *_surveyed(), "_version.py", RECORD}:
            (root / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(INSTALLED / path, root / path)
    patcher.plan_revert(Tree(root)).carry_out()
    return root


@functools.cache
def _surveyed():
    files = patcher.plan_apply(Tree(INSTALLED)).fit.survey.files
    return [path for path in files if (INSTALLED / path).exists()]


def unlisted(wrapped):
    """Of the functions that a server has wrapped, by file and name: those that are no need."""
    listed = {name for need in SERIES.needs for name in need.names}
    return {(path, name) for path, name in wrapped if name.rpartition(".")[2] not in listed}


def rename(tree, old):
    """As a release would: everywhere. A comment may keep the old name."""
    for file in tree.rglob("*.py"):
        if old in (text := file.read_text()):
            file.write_text(re.sub(rf"\b{old}\b", f"{old}_2", text) + f"\n# It was called {old}.\n")


def nightly(tree):
    """A third of its core files differ from the release's."""
    for path in list(SERIES.fingerprints)[::3]:
        (tree / path).write_bytes((tree / path).read_bytes() + b"\nNEW = 1\n")


def conflict_with(tree, patch):
    hunk = diff.parse(SERIES.patches[patch])[-1]
    block, file = b"\n".join(hunk.before), tree / hunk.path
    file.write_bytes(file.read_bytes().replace(block, block.replace(b"\n", b"  # mine\n")))
    return hunk.path


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and ".git" not in path.parts)
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def git(folder, *arguments):
    variables = {**os.environ, "GIT_CONFIG_GLOBAL": os.devnull}
    command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", *arguments]
    done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, check=True)
    return done.stdout.decode()


def commit(folder):
    for arguments in (["init"], ["add", "."], ["commit", "-m", "All files"]):
        git(folder, *arguments)
