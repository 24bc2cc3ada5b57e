"""The ways to pass --speculative-config to SGLang. test_methods.py serves each method."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from specdial.harness.server import CPU_ENVIRONMENT
from support import HAS_V1
from support.forked import in_fork
from support.runs import Request, prompts, run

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


@pytest.mark.parametrize(
    ("config", "flags", "message"),
    [
        ({"method": "mtp"}, [], "no MTP layers in a LlamaForCausalLM"),
        ({"method": "ngram"}, ["--speculative-num-draft-tokens", 9], "clashes with"),
    ],
)
def test_a_config_that_cannot_work_is_refused(tiny, config, flags, message):
    config = json.dumps({**config, "num_speculative_tokens": 3})
    status, output = doctor(tiny, "--speculative-config", config, *flags)
    assert status == 1
    assert message in output


@pytest.mark.proof
def test_without_a_threshold_it_speculates_as_stock_does(tiny, tmp_path):
    (path := tmp_path / "draft.yaml").write_text(f"model: {tiny.draft}\nnum_speculative_tokens: 2")
    requests = [Request(prompts(1)[0], 20)]
    with tiny.start("plain", "--speculative-config", path) as server:
        result = run(server, requests)
        assert "specdial" not in server.call("/server_info")["internal_states"][0]
        assert "--speculative-config became --speculative-algorithm EAGLE3" in server.log
    assert result.tokens == tiny.greedy(requests)
    assert result.accepted > 0


@(pytest.mark.full if HAS_V1 else pytest.mark.once)
def test_the_offline_example(tiny, tmp_path):
    command = [sys.executable, EXAMPLE, "--target", tiny.target, "--draft", tiny.draft]
    variables = {**os.environ, **CPU_ENVIRONMENT, "TMPDIR": str(tmp_path)}
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    alone, together = (line.split() for line in done.stdout.splitlines() if " steps " in line)
    assert (int(alone[0]) > 0, int(alone[-2])) == (True, 0)
    assert int(together[-2]) > 0
    assert done.stdout.count("\nA: ") == 7
