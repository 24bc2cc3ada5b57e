"""doctor on launches as operators write them. `ForkedServer` compares it with each real start."""

import json
import os
import shlex
import subprocess
import sys

import pytest

from specdial.errors import SpecdialError
from specdial.tools.gpucheck import tiny as tiny_files
from specdial.tools.gpucheck import tiny_block
from support import dspark_exports, families, fleet, hub, second_opinion, since
from support.forked import in_fork
from support.runs import Request, prompts, run

THRESHOLD = "--speculative-disable-batch-threshold"
DRAFT = "--speculative-draft-model-path"
newest = pytest.mark.skipif(not since("1.0.1"), reason="only this release serves it here")


def mtp_models(folder, family):
    target, _, _ = getattr(families, family)(folder)
    flags = ["--speculative-algorithm", "NEXTN", "--speculative-num-steps", 3, *fleet.CHAIN]
    return fleet.Models(target, None, *flags, "--max-mamba-cache-size", 64, THRESHOLD, 8)


@newest
@pytest.mark.parametrize("family", ["qwen3_next", "qwen3_5"])
def test_an_mtp_launch_needs_no_draft_path(tmp_path, family):
    report = mtp_models(tmp_path, family).doctor("plain-overlap", environment=fleet.GRAPHS)
    assert (report["ok"], report["draft_upkeep"], report["off_step"]) == (True, "fill", "decode")
    assert report["graphs"]["count"] > 0


@newest
@pytest.mark.full
def test_that_mtp_launch_starts_with_graphs_and_speculates(tmp_path):
    flags = [fleet.LARGEST_GRAPH, 2, "--context-length", 256, "--skip-server-warmup"]
    variables = {"SGLANG_MAMBA_CONV_DTYPE": "float32", **fleet.GRAPHS}
    models = mtp_models(tmp_path, "qwen3_next")
    with models.start("plain-overlap", *flags, environment=variables) as server:
        assert run(server, [Request(prompts(1)[0], 30)], 2).accepted > 0


@pytest.mark.parametrize("more", [[], ["--lora-paths", "mine=/somewhere"]], ids=["bare", "paths"])
def test_lora_without_speculation_is_accepted(tiny, more):
    shape = ["--max-lora-rank", 8, "--lora-target-modules", "q_proj"]
    assert tiny.doctor("plain", "--enable-lora", *shape, *more)["ok"]


def assert_names(reasons, *texts):
    assert [sum(text in reason for reason in reasons) for text in texts] == [1] * len(texts)
    assert len(reasons) == len(texts), reasons


def test_doctor_and_the_server_name_each_refusal(tiny, tmp_path):
    draft = tiny_files.write_draft(tmp_path / "draft", tie_word_embeddings=True)
    flags = [DRAFT, draft, "--pp-size", 2]
    flags += ["--speculative-auto-state", tmp_path / "no" / "auto.json"]
    options = {"threshold": -3, "environment": {"SGLANG_SCHEDULER_SKIP_ALL_GATHER": "1"}}
    named = ("whole number", "--pp-size", "ALL_GATHER", "does not exist", "head-tied")
    assert_names(tiny.doctor("chain", *flags, **options)["refused"], *named)
    with pytest.raises(SpecdialError, match="stopped while starting") as stop:
        tiny.start("chain", *flags, **options)
    assert all(text in str(stop.value) for text in named)


def test_our_refusals_are_named_when_sglang_stops_first(tiny):
    report = tiny.doctor("chain", "--no-such-flag", "--pp-size", 2, DRAFT, "/no/d", threshold=-3)
    assert_names(report["refused"], "--no-such-flag", "--pp-size", "whole number", "/no/d")


@pytest.mark.parametrize("flag", ["--model-path", "--model", "--tokenizer-path", DRAFT])
@pytest.mark.parametrize("path", ["/no/such/folder", "./no-such", "no/such/folder"])
def test_a_mistyped_folder_is_called_one(tiny, flag, path):
    assert tiny.doctor("chain", flag, path)["refused"] == [
        f"There is no folder {path!r}. Correct the path."
    ]


def test_a_mistyped_folder_in_a_config_is_called_one(tiny):
    config = json.dumps({"method": "eagle3", "model": "/no/draft", "num_speculative_tokens": 3})
    (reason,) = tiny.doctor("plain", "--speculative-config", config)["refused"]
    assert reason.startswith("There is no folder '/no/draft'")


@pytest.mark.parametrize("flag", ["--model-path", DRAFT])
def test_a_hub_that_is_down_leaves_the_answer_open(tiny, flag):
    report = tiny.doctor("chain", flag, "owner/model", prepare=hub.go_down)
    assert (report["ok"], report["refused"]) == (None, [])
    assert_names(report["unchecked"], "the Hub cannot be reached")


def test_a_certain_refusal_outweighs_an_open_answer(tiny):
    report = tiny.doctor("chain", DRAFT, "owner/model", threshold=-3, prepare=hub.go_down)
    assert (report["ok"], len(report["refused"]), len(report["unchecked"])) == (False, 1, 1)


def test_a_name_that_the_hub_denies_is_refused(tiny):
    report = tiny.doctor("chain", DRAFT, "owner/model", prepare=hub.deny_all)
    assert_names(report["refused"], "the Hub does not serve a model of that name")


def test_an_sglang_that_does_not_import_leaves_the_answer_open(tiny, tmp_path):
    (tmp_path / "torch.py").write_text("raise OSError('libcudnn.so.9: cannot open it')")
    path = os.pathsep.join([str(tmp_path), os.environ["PYTHONPATH"]])
    command = [sys.executable, "-m", "specdial", "doctor", "--model-path", tiny.target]
    variables = {**os.environ, "PYTHONPATH": path, "SPECDIAL_CPU": ""}
    for device in ([], ["--device", "cpu"]):
        done = subprocess.run([*command, *device], env=variables, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (2, "")
        assert "SGLang does not import here: libcudnn.so.9" in done.stdout
        assert done.stdout.endswith("Could not check whether the server would start.\n")


@pytest.mark.full
def test_a_missing_torchvision_leaves_the_answer_open(tiny, tmp_path):
    (tmp_path / "torchvision.py").write_text("raise ModuleNotFoundError('no torchvision')")
    path = os.pathsep.join([str(tmp_path), os.environ["PYTHONPATH"]])
    flags = [*map(str, tiny.flags("chain")[0]), "--device", "cpu"]
    variables = {**os.environ, "PYTHONPATH": path, "SPECDIAL_CPU": ""}
    command = [sys.executable, "-m", "specdial", "doctor", *flags]
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert (done.returncode, "Traceback" in done.stderr) == (2, False)
    assert "SGLang does not import here" in done.stdout


@pytest.mark.parametrize("quoted", [False, True])
def test_a_whole_command_is_taken_with_its_variables(tiny, quoted):
    flags = [*map(str, tiny.flags("chain")[0]), "--device", "cpu"]
    for variables, status in (([], 0), (["SGLANG_SCHEDULER_SKIP_ALL_GATHER=1"], 1)):
        words = [*variables, "python3", "-m", "sglang.launch_server", *flags]
        found, text = in_fork(["doctor", *([shlex.join(words)] if quoted else words)])
        assert (found, "ALL_GATHER" in text) == (status, bool(variables)), text


@newest
@pytest.mark.parametrize("worker", fleet.BLOCKS)
def test_a_block_draft_that_would_crash_is_refused(tiny, tmp_path, worker):
    taps = {"target_layer_ids": [0, 5, 9], "mask_token_id": tiny_block.MASK}
    draft = fleet.BLOCKS[worker](tmp_path, tiny.target, dflash_config=taps)
    assert_names(tiny.doctor(worker, DRAFT, draft)["refused"], "taps-count")


@newest
@pytest.mark.full
@pytest.mark.parametrize("worker", fleet.BLOCKS)
def test_that_block_draft_does_crash(tiny, tmp_path, worker):
    taps = {"target_layer_ids": [0, 5, 9], "mask_token_id": tiny_block.MASK}
    draft = fleet.BLOCKS[worker](tmp_path, tiny.target, dflash_config=taps)
    with pytest.raises(SpecdialError, match="stopped while starting"):
        tiny.start(worker, DRAFT, draft)


@newest
@pytest.mark.full
def test_an_older_dspark_export_is_useless_until_it_gets_the_key_that_is_asked_for(tiny, tmp_path):
    def serve(name, **keys):
        draft = dspark_exports.write(tmp_path / name, tiny.target, **keys)
        flags = [DRAFT, draft, "--speculative-dspark-block-size", tiny_block.DEPTH]
        with tiny.start("dspark", *flags) as server:
            accepted = run(server, [Request(text, 40) for text in prompts(2)], 2).accepted
            return accepted, 'Add "sample_from_anchor": false' in server.log

    (before, warned), (after, warned_again) = serve("old"), serve("new", sample_from_anchor=False)
    assert (warned, warned_again) == (True, False)
    assert after > 20 > 2 * before


def test_the_comparison_fails_when_doctor_and_a_server_differ(tiny, tmp_path):
    sound, refused = tiny.doctor("chain"), tiny.doctor("chain", threshold=-3)
    (tmp_path / second_opinion.FILE).write_text(json.dumps(sound))
    with pytest.raises(AssertionError, match="doctor refused nothing"):
        second_opinion.assert_foresaw_stop(tmp_path, "")
    with pytest.raises(AssertionError, match="the status has"):
        second_opinion.assert_foresaw_status(tmp_path, sound | {"draft_upkeep": "extend"})
    (tmp_path / second_opinion.FILE).write_text(json.dumps(refused))
    with pytest.raises(AssertionError, match="the server started"):
        second_opinion.assert_foresaw_start(tmp_path)
    with pytest.raises(AssertionError, match="doctor said"):
        second_opinion.assert_foresaw_stop(tmp_path, "specdial.errors.SpecdialError: another")
