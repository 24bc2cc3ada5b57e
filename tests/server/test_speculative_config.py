"""The ways to pass --speculative-config to SGLang. test_methods.py serves each method."""

import functools
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from specdial.tools.server import CPU_ENVIRONMENT
from support import fleet, gemma, hub, since
from support.forked import in_fork
from support.runs import THRESHOLD, Request, prompts, run, wave

EXAMPLE = Path(__file__).parents[2] / "examples" / "offline.py"


def doctor(tiny, *flags):
    return in_fork(["doctor", "--device", "cpu", "--model-path", tiny.target, *flags])


def test_doctor_prints_the_flags_that_a_mapping_in_a_config_file_became(tiny, tmp_path):
    (path := tmp_path / "server.yaml").write_text(
        f"speculative-config:\n  model: {tiny.draft}\n  num_speculative_tokens: 2\n"
        "  enforce_eager: true\n  num_speculative_tokens_per_batch_size: [[1, 4, 2], [5, 9, 0]]\n"
    )
    status, output = doctor(tiny, "--config", path)
    assert status == 0, output
    assert "eagle3, from its tensors" in output
    assert "--speculative-num-draft-tokens 3 --speculative-batch-schedule 4:2" in output
    assert "enforce_eager is ignored" in output


def test_vllms_other_spellings_reach_sglangs_parser(tiny):
    status, output = doctor(
        tiny,
        *("-sc", json.dumps({"model": str(tiny.draft), "num-speculative-tokens": 5})),
        *("--speculative-config.num_speculative_tokens", 2, "--spec-method", "eagle3"),
        *("--speculative_config.disable-by-batch-size=9", "-sc.moe_backend", "no_such_kernel"),
        *("-sc.draft_load_config.load_format", "safetensors"),
    )
    assert status == 0, output
    assert "--speculative-num-draft-tokens 3 --speculative-draft-load-format safetensors" in output
    assert "--speculative-disable-batch-threshold 8" in output
    assert "moe_backend is ignored" in output
    assert "deep_gemm" in output  # among the values that this release has


@pytest.mark.parametrize("key", ["model", "subfolder"])
def test_names_on_modelscope_are_read_there(tiny, tmp_path, key):
    target = shutil.copytree(tiny.target, tmp_path / "owner" / "target")
    shutil.copytree(tiny.draft, target / "quick" if key == "subfolder" else target.parent / "quick")
    config = {key: "quick" if key == "subfolder" else "owner/quick", "num_speculative_tokens": 2}
    flags = ["--model-path", "owner/target", "--speculative-config", json.dumps(config)]
    prepare = functools.partial(hub.use_modelscope, tmp_path)
    report = tiny.doctor("plain", *flags, prepare=prepare)
    assert report["refused"] + report["unchecked"] == []
    became = report["speculative_config"]
    assert (became["method"], became["detected_from"]) == ("eagle3", "its tensors")


@pytest.mark.full
@pytest.mark.skipif(not since("1.0.1"), reason="other releases cannot switch them all")
@pytest.mark.parametrize(
    ("name", "algorithm"), [("dflash", "DFLASH"), ("dspark", "DSPARK"), ("mtp", "FROZEN_KV_MTP")]
)
def test_a_block_draft_or_an_assistant_is_detected_and_speculates(tiny, tmp_path, name, algorithm):
    if name == "mtp":
        written = gemma.Models(tmp_path)
        models = fleet.Models(written.target, written.draft)
    else:
        models = fleet.Models(tiny.target, fleet.BLOCKS[name](tmp_path / "draft", tiny.target))
    config = {"model": str(models.draft), "disable_by_batch_size": THRESHOLD + 1}
    requests = wave(prompts(5), long=48, short=6)
    # One fewer than the blocks were made for.
    with models.start("plain-overlap", "-sc", json.dumps(config), "--spec-tokens", 3) as server:
        assert f"(method {name}, from its config)" in server.log
        assert server.call("/server_info")["speculative_algorithm"] == algorithm
        result = run(server, requests)
    assert result.modes == [True, False, True]
    assert {step["depth"] for step in result.steps} == {0, 3}
    assert result.accepted > 0
    for request, answer in zip(requests, result.tokens, strict=True):
        assert len(answer) == request.tokens
        models.assert_greedy(request.prompt, answer)


@pytest.mark.parametrize(
    ("config", "flags", "message"),
    [
        ({"method": "mtp"}, [], "no MTP layers in a LlamaForCausalLM"),
        ({"method": "ngram"}, ["--speculative-num-draft-tokens", 9], "clashes with"),
        ({"method": "eagle", "model": "/no", "quantization": "fp88"}, [], "Did you mean 'fp8'?"),
    ],
)
def test_a_config_that_cannot_work_is_refused(tiny, config, flags, message):
    config = json.dumps({**config, "num_speculative_tokens": 3})
    status, output = doctor(tiny, "--speculative-config", config, *flags)
    assert status == 1
    assert message in output


def test_without_a_threshold_it_speculates_as_stock_does(tiny, tmp_path):
    (path := tmp_path / "draft.yaml").write_text(f"model: {tiny.draft}\nnum_speculative_tokens: 2")
    requests = [Request(prompts(1)[0], 20)]
    with tiny.start("plain", "--speculative-config", path) as server:
        result = run(server, requests)
        assert "specdial" not in server.call("/server_info")["internal_states"][0]
        assert "--speculative-config became --speculative-algorithm EAGLE3" in server.log
    assert result.tokens == tiny.greedy(requests)
    assert result.accepted > 0


@pytest.mark.once
def test_the_offline_example(tiny, tmp_path):
    command = [sys.executable, EXAMPLE, "--target", tiny.target, "--draft", tiny.draft]
    variables = {**os.environ, **CPU_ENVIRONMENT, "TMPDIR": str(tmp_path)}
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    alone, together = (line.split() for line in done.stdout.splitlines() if " steps " in line)
    assert (int(alone[0]) > 0, int(alone[-2])) == (True, 0)
    assert int(together[-2]) > 0
    assert done.stdout.count("\nA: ") == 7
