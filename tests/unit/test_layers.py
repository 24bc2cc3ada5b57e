"""Which parts of the overlay may import which, and what each release and method must have."""

import ast
import functools
import graphlib
import re
import subprocess
import sys

from specdial.catalog import methods
from specdial.catalog.supported import LOADERS, RELEASES
from support import NEWEST, REPO

PACKAGE = REPO / "overlay/specdial"
OPEN_TO_ALL = {"errors", "numbers", "quoting", "tables", "version", "wrapping"}
ROLES = "runtime/base"
FOR_A_SERVER = {"catalog", "control", "cpu", "drafts", "files", "patching", "runtime"}
FOR_A_SERVER |= {"vllm_config", "__init__"}
# A file follows the longest entry that its path starts with. It may import from that entry too.
MAY_IMPORT = {
    **{name: set() for name in OPEN_TO_ALL},
    "catalog": set(),
    "patching": {"catalog"},
    "control": {"catalog"},
    "files": set(),
    "drafts": {"catalog", "files", "patching"},
    "vllm_config": {"catalog", "control", "files", "drafts"},
    "runtime": {"catalog", "control"},
    "runtime/graphs": {ROLES, "control"},
    "runtime/upkeep": {ROLES, "catalog", "control", "runtime/graphs"},
    # Penalties say what their buffers cost, in the terms of the graphs' reserve.
    "runtime/requests": {ROLES, "catalog", "control", "runtime/graphs"},
    "runtime/reports": {ROLES, "control"},
    # The self-check compares what each way of upkeep leaves in the draft.
    "runtime/selfcheck": {ROLES, "control", "runtime/upkeep"},
    "runtime/weights": {ROLES, "catalog", "control"},
    "cpu": set(),
    "releases": FOR_A_SERVER,
    "operating": {"control"},
    "tools": {*FOR_A_SERVER, "releases", "operating"},
    "hooks": {*FOR_A_SERVER, "releases"},
    "__init__": {"operating"},
    "cli": {"__init__"},  # It loads a command by its name.
    "__main__": {"cli"},
}


@functools.cache
def imports_by_file():
    """Of both packages, by module. Imports inside functions and under TYPE_CHECKING count."""
    paths = {
        ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path
        for path in PACKAGE.parent.rglob("*.py")
    }
    found = {module: set() for module in paths}
    for module, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text())):
            names = []
            if isinstance(node, ast.ImportFrom):
                assert not node.level, f"{module} has a relative import"
                names = [f"{node.module}.{each.name}" for each in node.names]
            elif isinstance(node, ast.Import):
                names = [each.name for each in node.names]
            for name in names:
                holder = name.rpartition(".")[0]
                guesses = (name, f"{name}.__init__", holder, f"{holder}.__init__")
                found[module].update([each for each in guesses if each in paths][:1])
    return found


def imports_in_the_wheel():
    """Pairs of paths like `runtime/base`: a file, and one that it imports."""
    return [
        tuple(each.removeprefix("specdial.").replace(".", "/") for each in (module, name))
        for module, names in imports_by_file().items()
        for name in sorted(names)
        if module.startswith("specdial.")
    ]


def within(path, entries):
    return [entry for entry in entries if f"{path}/".startswith(f"{entry}/")]


def test_no_files_import_each_other():
    graphlib.TopologicalSorter(imports_by_file()).prepare()


def test_each_file_imports_only_what_its_folder_may():
    def may(path, imported):
        entry = max(within(path, MAY_IMPORT), key=len)
        return within(imported, {entry, *OPEN_TO_ALL, *MAY_IMPORT[entry]})

    assert {path.stem for path in PACKAGE.glob("[a-z]*")} <= MAY_IMPORT.keys()
    assert [pair for pair in imports_in_the_wheel() if not may(*pair)] == []


def test_no_adapter_imports_another_and_what_they_share_imports_none():
    adapters = {f"releases/{release.adapter}" for release in RELEASES.values()}
    bound = {*adapters, "releases/common"}
    pairs = [(a, b) for a, b in imports_in_the_wheel() if within(a, bound) and within(b, adapters)]
    assert pairs
    assert [(a, b) for a, b in pairs if within(a, adapters) != within(b, adapters)] == []


def test_the_records_need_neither_torch_nor_sglang():
    code = "import sys, specdial.catalog.supported as s; s.methods.every(); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True, cwd=PACKAGE.parent)
    assert not {"torch", "sglang"} & set(modules.split())


def test_every_list_of_releases_is_the_records():
    listed = subprocess.check_output([REPO / "scripts/env", "--list"], text=True).split()
    assert listed == list(RELEASES) == list(LOADERS)
    series = {path.name.removeprefix("sglang-") for path in (REPO / "patches").glob("sglang-*")}
    assert series == set(RELEASES)
    for release in RELEASES.values():
        assert release.loader is LOADERS[release.version]
        assert f'"sglang=={release.version}"' in (REPO / "pyproject.toml").read_text()


def test_every_method_has_a_driver_from_its_first_release_on():
    first = {"FROZEN_KV_MTP": "0.5.19", "DFLASH": "1.0.1", "DSPARK": "1.0.1"}
    versions = list(RELEASES)
    for method in methods.BUILT_IN:
        able = [version for version, release in RELEASES.items() if release.switches(method)]
        assert able == versions[versions.index(first.get(method.algorithm, versions[0])) :]
    for release in RELEASES.values():
        for path in release.drivers.values():
            module, _, function = path.partition(":")
            source = (PACKAGE.parent / f"{module.replace('.', '/')}.py").read_text()
            assert f"\ndef {function}(" in source


def test_no_test_or_rule_picks_out_the_newest_release_by_name():
    """The next release would silently lose it. `since` and NEWEST carry it on."""
    newest = re.escape(f'"{NEWEST}"')
    picks = re.compile(rf"[=!]= {newest}|{newest}:| in [(\[{{][^()]*{newest}")
    paths = [*(REPO / "tests").rglob("*.py"), *PACKAGE.rglob("*.py")]
    assert [path.name for path in paths if picks.search(path.read_text())] == []
