"""What a patched server does without our flags, and how off compares with upstream's own."""

import json

import pytest

from support import HAS_V1, RELEASE, trees
from support.runs import THRESHOLD, Request, prompts, run, wave

WAVE = wave(prompts(5))


def traced(server, threshold=None):
    server.probe("trace")
    result = run(server, WAVE, threshold)
    return result, {path.split("/")[0] for path in server.probe("traced_files")}


@pytest.mark.parametrize("worker", ["chain", "overlap"])
def test_without_our_flags_no_specdial_code_runs_outside_cpu(tiny, worker):
    with tiny.start(worker, threshold=None) as server:
        stock, packages = traced(server)
        state = server.call("/server_info")["internal_states"][0]
    assert packages == {"cpu"}
    assert stock.tokens == tiny.greedy(WAVE)
    assert stock.accepted > 10
    assert "specdial" not in state
    assert state["effective_max_running_requests_per_dp"] == 48


def test_with_our_flags_the_same_trace_sees_the_switch_and_every_hook_is_listed(tiny):
    with tiny.start("overlap") as server:
        assert {"releases", "runtime", "control"} < traced(server, THRESHOLD)[1]
        wrapped = server.probe("wrapped_functions")
    assert len(wrapped) > 5
    assert trees.unlisted(wrapped) == set()


@pytest.mark.skipif(RELEASE == "0.5.9", reason="this release has no --speculative-adaptive")
def test_upstreams_adaptive_mode_is_untouched(tiny, tmp_path):
    config = tmp_path / "adaptive.json"
    by_batch = {"1": {"candidate_steps": [3]}, "3": {"candidate_steps": [0]}}
    config.write_text(json.dumps({"candidate_steps": [1, 3]} if HAS_V1 else by_batch))
    flags = ["--speculative-adaptive", "--speculative-adaptive-config", config]
    with tiny.start("overlap", *flags, threshold=None) as server:
        assert run(server, WAVE).tokens == tiny.greedy(WAVE)
        if not HAS_V1:
            # At zero steps it still runs the draft on every step. Our off runs it on none.
            crowd = [Request(prompt, 12) for prompt in prompts(4)]
            server.probe("count_draft_layer")
            steps = run(server, crowd).steps
            assert "steps 3 -> 0" in server.log
            assert server.probe("count_draft_layer") > len(steps) >= 11
            ours = tiny.shared("overlap")
            ours.probe("count_draft_layer")
            run(ours, crowd, THRESHOLD)
            assert ours.probe("count_draft_layer") == 0
