"""`hooks` has every name of SGLang's that the overlay uses, so that no rename goes unseen."""

import argparse
import ast
import collections
import contextlib
import inspect
import logging
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from specdial.catalog.supported import RELEASES
from specdial.cli import main
from specdial.errors import SpecdialError
from specdial.patching.patcher import pristine_reader, require_applied
from specdial.patching.series import Series, shipped
from specdial.patching.signatures import names_in
from specdial.patching.tree import Tree
from specdial_dev.patching import hook_list, usage
from support import RELEASE
from support.trees import INSTALLED, SERIES, contents

REFRESH = "run `specdial refresh-patches --hooks .envs/*/lib/python*/site-packages/sglang`"
LAUNCH = usage.OVERLAY / "releases" / "common" / "launch.py"

LIBRARIES = (
    *(int, str, list, dict, set, type, collections.deque, collections.namedtuple("Record", "")),
    *(argparse.Namespace, contextlib.ExitStack, inspect.Signature, logging.Logger, Path),
    *(np.ndarray, torch.Tensor, torch.Generator, torch.nn.Module, torch.cuda.Event, torch.cuda),
)
# What else the overlay reads on objects that are not SGLang's, or that it adds itself.
NOT_SGLANGS = {
    *("architectures", "choices", "in_features", "labels", "Socket", "__file__"),
    *("speculative_skip_draft_check", "speculative_skip_self_check", "speculative_auto_state"),
    *("co_filename", "f_back", "f_code", "memory_info", "overloadpacket", "rss"),
    *("speculative_config", "eos_token_id", "decompress", "eof", "fileno", "flush", "hex"),
    *("st_size", "strerror", "__closure__", "cell_contents", "headers", "kwargs"),
    "additional_stop_token_ids",  # SGLang adds it to a tokenizer
    "_resolved_overrides",  # SGLang adds it to the arguments
    *("deterministic", "mamba"),  # groups of flags, as `overlap` below
    "token_ordering",  # a buffer that is registered by name
    *("w13_weight", "w2_weight"),  # registered by name, and only the CPU back end reads them
    "extend_seq_lens_tensor",  # no class declares it, and only the CPU back end reads it
    "overlap",  # a group of flags, which SGLang makes at run time; its class is listed by hand
}


def listed(series):
    return {name.rpartition(".")[2] for _, name in series.hooks}


def rename(tree, old):
    """As a release would: everywhere. A comment may keep the old name."""
    for file in tree.rglob("*.py"):
        text, count = re.subn(rf"\b{old}\b", f"{old}_2", file.read_text())
        if count:
            file.write_text(f"{text}\n# It was called {old}.\n")


def refused_settings():
    """UNSUPPORTED and UNSUPPORTED_VARIABLES, read without importing SGLang."""
    statements = ast.parse(LAUNCH.read_text()).body
    values = {
        ast.unparse(node.targets[0]): node.value
        for node in statements
        if isinstance(node, ast.Assign)
    }
    tuples = [values["UNSUPPORTED"], values["UNSUPPORTED_VARIABLES"]]
    return [name for value in tuples for name in ast.literal_eval(value)]


def test_hooks_is_up_to_date():
    wanted = hook_list.generate(SERIES, INSTALLED, pristine_reader(Tree(INSTALLED)))
    written = (SERIES.folder / "hooks").read_text()
    assert set(wanted.splitlines()) ^ set(written.splitlines()) == set(), REFRESH


@pytest.mark.once
@pytest.mark.parametrize("adapter", sorted({each.adapter for each in RELEASES.values()}))
def test_no_name_is_left_without_a_home(adapter):
    """The generator looks only in some of SGLang's files. This shows when it needs another."""
    served = [series for series in shipped() if RELEASES[series.release].adapter == adapter]
    files = usage.files_for(served[0].release)
    assert any(adapter in file.parts for file in files)
    used = usage.scan(files)
    ours = [names_in(file.read_bytes()).defined for file in usage.OVERLAY.parent.rglob("*.py")]
    libraries = map(dir, LIBRARIES)
    # Shared code may use a name that only the other adapter's releases have.
    known = NOT_SGLANGS.union(*ours, *libraries, *map(listed, shipped()))
    homeless = {name for name in used.attributes - known if not name.startswith("specdial")}
    advice = "if they stay, add their files to hook_list.HOMES, or the names to NOT_SGLANGS"
    assert not homeless, f"{sorted(homeless)}: {REFRESH}; {advice}"

    modules = {Path(path).stem for series in shipped() for path, _ in series.hooks}
    imported = {name for _, name in used.imports}
    assert imported.difference(modules, *map(listed, shipped())) == set(), REFRESH


@pytest.mark.once
def test_every_refused_setting_is_one_that_some_release_has():
    assert set(refused_settings()).difference(*map(listed, shipped())) == set()


@pytest.mark.once
def test_each_way_of_using_a_name_is_seen(tmp_path):
    (tmp_path / "adapter.py").write_text(
        "import torch\n"
        "from sglang.srt.managers import scheduler\n"
        "REFUSED = ('in_a_tuple',)\n"
        "@on_import('sglang.srt.late')\n"
        "def attach(self, worker):\n"
        "    wrap(worker, 'wrapped', self.ours)\n"
        "    replace(scheduler, replaced=torch.cuda.theirs)\n"
        "    with swapped(worker, SWAPPED=1):\n"
        "        self.runner.written = worker.read\n"
    )
    used = usage.scan([tmp_path / "adapter.py"])
    assert used.names == {"in_a_tuple", "wrapped", "replaced", "SWAPPED", "written", "read"}
    assert used.imports == {("sglang.srt.managers", "scheduler")}
    assert used.modules == {"sglang.srt.late"}


def renames():
    """A swapped global, an attribute of an untyped object, an import, a flag and a variable."""
    earlier = ["TREE_SPEC_KERNEL_AVAILABLE", "hot_token_id"]
    later = ["USE_FULL_MASK", "shared_read_done_event"]
    is_later = (INSTALLED / "srt" / "arg_groups" / "fields").is_dir()
    shared = ["CaptureHiddenMode", "enable_multi_layer_eagle", "SGLANG_SCHEDULER_SKIP_ALL_GATHER"]
    return [*(later if is_later else earlier), *shared]


@pytest.mark.parametrize("name", renames())
def test_a_renamed_name_fails_drift_and_apply_patches(tree, patch, capsys, name):
    rename(tree, name)
    before = contents(tree)
    assert f": {name} is gone" in patch("--allow-untested", status=1)
    assert contents(tree) == before
    assert main(["drift", str(tree)]) == 1
    assert f": {name} is gone" in capsys.readouterr().out


def test_every_refused_setting_of_this_release_is_hooked_where_it_is_declared():
    files = [INSTALLED / "srt/server_args.py", INSTALLED / "srt/environ.py"]
    declared = {
        (file.relative_to(INSTALLED).as_posix(), f".{name}")
        for file in (*files, *INSTALLED.glob("srt/arg_groups/**/*.py"))
        for name in refused_settings()
        if re.search(rf"^    {name}(: | = Env)", file.read_text(), re.MULTILINE)
    }
    assert len(declared) > 3
    assert declared - SERIES.hooks.keys() == set()


def test_a_server_refuses_a_rename_that_came_after_the_patches(tree, patch):
    patch()
    require_applied(Tree(tree), RELEASE)
    rename(tree, "SGLANG_SCHEDULER_SKIP_ALL_GATHER")
    with pytest.raises(SpecdialError, match="SGLANG_SCHEDULER_SKIP_ALL_GATHER is gone"):
        require_applied(Tree(tree), RELEASE)


@pytest.fixture
def copy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("patches") / SERIES.folder.name
    return shutil.copytree(SERIES.folder, folder)


def test_refreshing_hooks_adds_what_is_used_and_drops_what_is_not(tree, patch, copy):
    patch()
    line = "srt/environ.py .SGLANG_SCHEDULER_SKIP_ALL_GATHER\n"
    text = (copy / "hooks").read_text()
    assert line in text
    (copy / "hooks").write_text(text.replace(line, "srt/environ.py .NO_LONGER_USED\n"))
    assert main(["refresh-patches", "--hooks", str(tree), f"--patches={copy.parent}"]) == 0
    assert contents(copy) == contents(SERIES.folder)


def test_regenerating_for_a_new_release_cannot_drop_a_renamed_flag(tree, copy):
    rename(tree, "enable_multi_layer_eagle")
    series = Series(copy.rename(copy.with_name("sglang-9.0")))
    with pytest.raises(SpecdialError, match="has no enable_multi_layer_eagle"):
        hook_list.generate(series, tree, Tree(tree).read)


def test_hooks_are_not_refreshed_from_an_edited_tree(tree, copy, capsys):
    rename(tree, "run_batch")
    assert main(["refresh-patches", "--hooks", str(tree), f"--patches={copy.parent}"]) == 1
    assert "Give an unedited one" in capsys.readouterr().err
    assert contents(copy) == contents(SERIES.folder)
