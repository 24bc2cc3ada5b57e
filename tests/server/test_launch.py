"""The four ways to pass a flag, and what stops start-up."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from specdial.errors import SpecdialError
from specdial.operating.client import greedy
from specdial.tools.server import CPU_ENVIRONMENT, CPU_FLAGS, Server
from support import HAS_V1
from support.runs import prompts

NO_LOOKUP = ["--speculative-lookup", "off"]
THRESHOLD = "--speculative-disable-batch-threshold"
RESUME = "--speculative-resume-batch-threshold"

ENGINE = """
import json, sys
import sglang

if __name__ == "__main__":
    engine = sglang.Engine(**json.loads(sys.argv[1]))
    engine.generate(input_ids=[[5, 6], [7, 8], [9]], sampling_params=json.loads(sys.argv[2]))
    status = engine.get_server_info()["internal_states"][0]["specdial"]
    print("status:", json.dumps(status), flush=True)
    engine.shutdown()
"""


def refusal(tiny, worker, *flags, **options):
    with pytest.raises(SpecdialError, match="The server stopped while starting") as stop:
        tiny.start(worker, *flags, threshold=None, **options)
    return str(stop.value)


@pytest.mark.full
def test_sglang_serve_with_a_yaml_file_saved_on_windows(tiny, tmp_path):
    config = tmp_path / "server.yaml"
    config.write_bytes(f"\ufeff{THRESHOLD[2:]}: 2\r\n\r\n{RESUME[2:]}: 1\r\n".encode())
    flags, variables = tiny.flags("overlap", threshold=None)
    command = (Path(sys.executable).with_name("sglang"), "serve")
    flags += [*CPU_FLAGS, "--config", config]
    with Server(flags, {**CPU_ENVIRONMENT, **variables}, command) as server:
        server.wait()
        server.generate(prompts(3), greedy(6))
        status = server.status()
    assert (status["threshold"], status["resume_threshold"]) == (2, 1)
    assert status["plain_steps"] >= 5


@pytest.mark.full  # the offline example passes a keyword too
def test_the_engine_takes_the_flag_as_a_keyword(tiny, tmp_path):
    script = tmp_path / "offline.py"
    script.write_text(ENGINE)
    keywords = {
        "model_path": str(tiny.target),
        "device": "cpu",
        "dtype": "float32",
        "speculative_algorithm": "EAGLE3",
        "speculative_draft_model_path": str(tiny.draft),
        "speculative_disable_batch_threshold": 2,
    }
    command = [sys.executable, script, json.dumps(keywords), json.dumps(greedy(6))]
    variables = {**os.environ, **CPU_ENVIRONMENT, "TMPDIR": str(tmp_path)}
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=600)
    assert "status:" in done.stdout, done.stderr
    status = json.loads(done.stdout.partition("status:")[2].splitlines()[0])
    assert status["threshold"] == 2
    assert status["plain_steps"] >= 5
    assert status["draft_forwards"] == 0


@pytest.mark.parametrize(
    ("worker", "flags", "message"),
    [
        ("chain", [THRESHOLD, "-1"], "must be a whole number of requests, 0 or more"),
        ("chain", [THRESHOLD, "eight"], "not 'eight'"),
        ("chain", [THRESHOLD, 2, RESUME, 3], "must not be above"),
        ("chain", [RESUME, 3], f"needs {THRESHOLD}"),
        (
            "plain",
            [THRESHOLD, 2, *NO_LOOKUP],
            "has no speculation to control. Add --speculative-algorithm",
        ),
        ("chain", [THRESHOLD, 2, "--pp-size", 2], "cannot switch under --pp-size"),
    ],
)
def test_a_wrong_flag_stops_start_up_before_any_model_loads(tiny, worker, flags, message):
    log = refusal(tiny, worker, *flags)
    assert message in log
    assert "Load weight" not in log


@pytest.mark.skipif(not HAS_V1, reason="this release has one worker")
def test_a_worker_that_is_not_hooked_stops_start_up(tiny):
    log = refusal(tiny, "overlap", THRESHOLD, 2, fault="only_v1_hooked")
    assert "cannot switch SGLang's EAGLEWorkerV2" in log


def test_an_explicit_request_cap_stands(tiny):
    with tiny.start("chain", "--max-running-requests", 7) as server:
        state = server.call("/server_info")["internal_states"][0]
    assert state["effective_max_running_requests_per_dp"] == 7
