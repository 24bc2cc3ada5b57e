"""Which parts of the overlay may import which, and what each release and method must have."""

import ast
import graphlib
import re
import subprocess
import sys

from specdial.catalog import methods
from specdial.catalog.supported import LOADERS, RELEASES
from support import NEWEST, REPO

PACKAGE = REPO / "overlay/specdial"
# A part imports only from the rows above its own, and from its own row without a cycle.
LAYERS = [
    {"errors", "control", "version"},
    {"methods", "supported", "wrapping", "textfiles", "patching", "cpu", "drafts"},
    {"answers", "arrivals", "runtime", "vllm_config"},
    {"releases", "hooks"},
]
TOOLS = {"bench", "bundle", "cli", "doctor", "gpucheck", "harness", "simulation", "tables"}
TOOLS |= {"gpus", "launch_line", "model_names", "operating"}


def imports_by_part():
    found = {}
    for path in PACKAGE.rglob("*.py"):
        part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            names = []
            if isinstance(node, ast.ImportFrom):
                names = [f"{node.module}.{each.name}" for each in node.names]
            elif isinstance(node, ast.Import):
                names = [each.name for each in node.names]
            ours = {name.split(".")[1] for name in names if name.startswith("specdial.")}
            found.setdefault(part, set()).update(ours - {part})
    return found


def test_no_parts_import_each_other():
    graphlib.TopologicalSorter(imports_by_part()).prepare()


def test_what_a_server_runs_imports_no_higher_layer_and_no_tool():
    imports, allowed = imports_by_part(), set()
    for layer in LAYERS:
        allowed |= layer
        for part in layer:
            assert imports[part] <= allowed, part
    assert set(imports) == allowed | TOOLS | {"training", "__init__", "__main__"}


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
    first = {"FROZEN_KV_MTP": "0.5.23", "DFLASH": "1.0.1", "DSPARK": "1.0.1"}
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
