"""Copies of the installed SGLang to patch."""

import importlib.util
import os
import shutil
import subprocess
from pathlib import Path

from specdial.patching import patcher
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
        hooked = (path for path, _ in SERIES.hooks)
        for path in {*PATCHED, *SERIES.fingerprints, *hooked, "_version.py", RECORD}:
            (root / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(INSTALLED / path, root / path)
    patcher.plan_revert(Tree(root)).carry_out()
    return root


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
