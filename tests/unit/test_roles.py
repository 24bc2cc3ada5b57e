"""mypy holds every driver and upkeep to the roles in runtime/base.py."""

import ast
import re
import shutil
import subprocess
import sys

import pytest

from support import REPO

ROLES = "runtime/base.py"
# The files that play each role.
PLAYERS = {
    "Driver": [
        "releases/sglang_0_5_9/drivers.py",
        *(f"releases/sglang_0_5_23/{name}.py" for name in ("driver", "eagle", "ngram")),
    ],
    "DepthStates": ["releases/sglang_0_5_9/depths.py", "releases/sglang_0_5_23/depths.py"],
    "Upkeep": ["runtime/upkeep/ways.py", "releases/common/trie.py"],
}


def members(role):
    tree = ast.parse((REPO / "overlay/specdial" / ROLES).read_text())
    (found,) = (node for node in tree.body if getattr(node, "name", None) == role)
    return [node.name for node in found.body if isinstance(node, ast.FunctionDef)]


@pytest.fixture(scope="module")
def mypy(tmp_path_factory):
    """Checks a copy of the overlay, with one member renamed in the files given."""
    folder = tmp_path_factory.mktemp("roles")
    package = shutil.copytree(REPO / "overlay/specdial", folder / "overlay/specdial")
    shutil.copy(REPO / "pyproject.toml", folder)

    def check(member=None, files=()):
        originals = {package / name: (package / name).read_text() for name in files}
        for path, text in originals.items():
            # Its uses in the same files go with it, as under an editor's renaming.
            path.write_text(
                re.sub(
                    rf"(def |self\.|super\(\)\.|^    ){member}\b", r"\1renamed", text, flags=re.M
                )
            )
        command = [sys.executable, "-m", "mypy", "overlay/specdial/releases"]
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        for path, text in originals.items():
            path.write_text(text)
        return result.stdout

    assert check().startswith("Success")
    return check


CASES = [(role, member) for role in PLAYERS for member in members(role)]
DEFAULT = {("Driver", "replace_off_step"), ("Upkeep", "owed")}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("role", "member"),
    [pytest.param(*case, marks=[] if case in DEFAULT else pytest.mark.full) for case in CASES],
)
def test_renaming_a_member_of_a_role_fails_mypy(mypy, role, member):
    report = mypy(member, PLAYERS[role])
    assert "error: " in report
    # For a role that a driver only holds, mypy names the role and not its member.
    assert re.search(rf'\b{member}\b|expected "DepthStates"', report), report
