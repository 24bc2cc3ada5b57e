"""How drafts are read and written: pickles, damaged files, the Hub and a full disk."""

import io
import json
import pickle
import subprocess
import sys
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch

from specdial.drafts import identify
from specdial.drafts.source import Source
from specdial.drafts.weights import list_tensors
from specdial.tools.gpucheck import tiny
from specdial_dev import smol
from support import hub, trees
from support.dialects import Checkpoint


@pytest.mark.parametrize("zipped", [True, False])
def test_views_in_a_bin_are_read_as_torch_reads_them(tmp_path, zipped):
    whole = torch.arange(24.0).view(4, 6)
    state = {
        "all": torch.nn.Parameter(whole),
        "rows": whole[2:],
        "turned": whole.T,
        "one": whole[1, 1],
    }
    state |= {"half": whole.bfloat16()[:, ::2], "none": whole[:0], "mask": whole > 5}
    torch.save(state, tmp_path / "w.bin", _use_new_zipfile_serialization=zipped)
    tensors = list_tensors(Source(str(tmp_path)))
    assert {name: t.values().tolist() for name, t in tensors.items()} == {
        name: t.tolist() for name, t in state.items()
    }
    assert tensors["turned"].values(2, 4).tolist() == whole.T[2:4].tolist()


@pytest.mark.parametrize("zipped", [True, False])
def test_pickled_code_is_never_run(do, draft, tmp_path, zipped):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    file = draft.saved_as("bin").write(do.folder) / "pytorch_model.bin"
    torch.save({"fc.weight": Trap()}, file) if zipped else file.write_bytes(pickle.dumps(Trap()))
    status, output = do.run("check", do.folder)
    assert (status, "holds pickled code" in output) == (2, True)
    assert not (tmp_path / "ran").exists()


POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"
WEIGHTS, BIN, CONFIG = "model.safetensors", "pytorch_model.bin", "config.json"


@pytest.mark.parametrize(
    ("files", "name", "damage", "reason"),
    [
        ("safetensors", WEIGHTS, lambda b: b[:-1], "is truncated"),
        ("safetensors", WEIGHTS, lambda b: b[:100], "is truncated"),
        ("safetensors", WEIGHTS, lambda b: b"", "is truncated"),
        ("safetensors", WEIGHTS, lambda b: POINTER, "Git LFS pointer"),
        ("safetensors", WEIGHTS, lambda b: b"<html>Sign in</html>", "not a safetensors file"),
        ("safetensors", WEIGHTS, lambda b: b.replace(b"shape", b"sh\xffpe"), "damaged header"),
        ("safetensors", WEIGHTS, None, "holds no weights"),
        ("shards", "model-2-of-2.safetensors", None, "lacks the shard model-2-of-2"),
        ("bin", BIN, lambda b: b[:-1000], "is truncated"),
        ("bin", BIN, lambda b: POINTER, "Git LFS pointer"),
        ("bin", BIN, lambda b: b"<html>Sign in</html>", "not a file of torch weights"),
        ("legacy", BIN, lambda b: b[:-1], "is truncated"),
        ("legacy", BIN, lambda b: b[:500], "is truncated"),
        ("bin", CONFIG, None, "has no config.json"),
        ("bin", CONFIG, lambda b: b[:-1], "not valid JSON"),
        ("bin", CONFIG, lambda b: b"[]", "not a JSON object"),
        ("bin", CONFIG, lambda b: b.replace(b": 128", b': "128"'), "Make it a whole number"),
        ("bin", CONFIG, lambda b: b'{"specdial": {"format": 2},' + b[1:], "Upgrade specdial"),
    ],
)
def test_a_damaged_file_is_named_as_such(do, draft, files, name, damage, reason):
    file = draft.saved_as(files).write(do.folder) / name
    file.write_bytes(damage(file.read_bytes())) if damage else file.unlink()
    for more in ([], [do.out]):
        status, output = do.run("convert" if more else "check", do.folder, *more)
        assert status == 2
        assert reason in output
    assert not do.out.exists()


def test_a_wrong_folder_is_named_as_such(do, models):
    reasons = {
        models.target: "is not an EAGLE draft",
        models.draft.parent: f"Did you mean {models.draft}?",
        models.draft / WEIGHTS: "Name the folder that holds it",
        do.out: "There is no folder",
    }
    for path, reason in reasons.items():
        status, output = do.run("check", path, "--json")
        assert status == 2
        assert reason in json.loads(output)["unreadable"]
    assert identify.config_of(str(do.out)) is None


@pytest.mark.parametrize(
    ("state", "reason"), [(hub.go_down, "cannot be reached"), (hub.deny_all, "does not serve")]
)
def test_a_hub_that_is_down_is_told_from_a_wrong_name(do, monkeypatch, state, reason):
    state(monkeypatch.setattr)
    status, output = do.run("check", "owner/model")
    assert (status, reason in output) == (2, True)


def test_a_name_on_modelscope_is_not_looked_for_on_the_hub(do, monkeypatch):
    monkeypatch.setenv("SGLANG_USE_MODELSCOPE", "true")
    hub.deny_all(monkeypatch.setattr)
    status, output = do.run("check", "owner/model")
    assert (status, "Give the folder that holds its download" in output) == (2, True)


def test_a_missing_package_is_not_blamed_on_the_draft(do, monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    status, output = do.run("check", "owner/model")
    assert (status, "This needs huggingface_hub" in output) == (2, True)


def test_a_hub_model_is_read_without_downloading_its_weights(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
    draft = Checkpoint(smol.DRAFT, tiny.write_target(tmp_path / "unused"))
    draft.put({"embed_tokens.weight": torch.ones(49152, 576, dtype=torch.bfloat16)})
    command = [sys.executable, "-m", "specdial", "draft", "check", "--target", smol.TARGET]
    outputs = [
        subprocess.run([*command, name], capture_output=True, text=True)
        for name in (draft.write(tmp_path / "draft"), smol.TARGET)
    ]
    assert "embedding differs from the target's" in outputs[0].stdout
    assert "is not an EAGLE draft" in outputs[1].stderr
    assert not list(tmp_path.glob("cache/**/*.safetensors"))


@pytest.mark.parametrize("served", ["0" * 40, None])
def test_a_hub_file_is_read_at_its_commit_or_else_at_a_mirrors_branch(monkeypatch, served):
    def open_(self, path, mode, revision, block_size):
        if revision != served:
            raise OSError("404")
        return io.BytesIO(b'{"hidden_size": 8}')

    info = SimpleNamespace(sha="0" * 40, siblings=[SimpleNamespace(rfilename="config.json")])
    monkeypatch.setattr("huggingface_hub.model_info", lambda *_, **__: info)
    monkeypatch.setattr("huggingface_hub.HfFileSystem.open", open_)
    assert Source("owner/model").json() == {"hidden_size": 8}


def test_convert_overwrites_nothing(do, draft):
    folder = draft.write(do.folder)
    do.out.mkdir()
    (do.out / "precious").write_text("kept")
    before = trees.contents(folder.parent)
    for out in (do.out, do.out / "precious", do.out / "precious" / "below", folder, folder / "in"):
        status, output = do.run("convert", folder, out)
        assert (status, "Name a" in output) == (1, True)
    assert trees.contents(folder.parent) == before


def test_a_failed_write_leaves_nothing(do, draft, monkeypatch):
    def fill_the_disk(tensors, file, metadata):
        file.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(safetensors.torch, "save_file", fill_the_disk)
    assert "No space left on device" in do.refusal(draft)
