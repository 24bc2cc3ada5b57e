"""The switch on every worker, with the tiny models."""

import itertools
import re

import pytest

from specdial.operating.client import RequestError
from support import RELEASE, fleet
from support.runs import (
    ACCEPTED,
    ALWAYS,
    THRESHOLD,
    Request,
    assert_switched_cleanly,
    draft_kv_gap,
    prompts,
    run,
    wave,
)

WAVE = wave(prompts(5))


@pytest.fixture(
    params=[*fleet.MAIN, *fleet.in_full_only(*(w for w in fleet.WORKERS if w not in fleet.MAIN))]
)
def worker(request):
    return request.param


def test_plain_decoding_equals_transformers(tiny):
    assert run(tiny.shared(), WAVE).tokens == tiny.greedy(WAVE)


def test_crossing_the_threshold_both_ways_changes_no_token(tiny, server):
    switched = assert_switched_cleanly(server, WAVE, tiny.greedy(WAVE))
    on = [step for step in switched.steps if step["on"]]
    assert switched.counters["speculative_steps"] == len(on)
    assert switched.counters["plain_steps"] == len(switched.steps) - len(on) >= 9
    assert switched.accepted > 10
    passes = {(step["on"], step["mode"]) for step in switched.steps}
    assert passes == {(True, "TARGET_VERIFY"), (False, "DECODE")}


def test_start_up_names_the_worker_the_reason_and_the_threshold(server, worker):
    (line,) = [line for line in server.log.splitlines() if "specdial: attached" in line]
    overlap = "on" if fleet.WORKERS[worker][1] else "off"
    assert re.search(rf"to {fleet.worker_class(worker)}, .*overlap scheduling is {overlap}", line)
    assert f"threshold {THRESHOLD};" in line
    status = server.status()
    assert (status["release"], status["worker"]) == (RELEASE, fleet.worker_class(worker))
    assert (status["draft_upkeep"], status["off_step"]) == ("fill", "decode")


def test_the_draft_stands_still_while_off_and_resumes_with_one_pass(server):
    steps = run(server, WAVE, THRESHOLD).steps
    assert {step["draft_forwards"] for step in steps if not step["on"]} == {0}
    resumed = next(b for a, b in itertools.pairwise(steps) if b["on"] and not a["on"])
    assert (steps[1]["draft_forwards"], resumed["draft_forwards"]) == (3, 4)


def test_a_request_that_lives_under_load_never_runs_the_draft(tiny, server):
    requests = [Request(prompt, 12) for prompt in prompts(4)]
    off = run(server, requests, THRESHOLD)
    assert off.tokens == tiny.greedy(requests)
    assert off.counters["draft_forwards"] == off.counters["speculative_steps"] == 0
    prompt_tokens = sum(len(request.prompt) for request in requests)
    assert off.counters["filled_tokens"] == prompt_tokens + 4 * off.counters["plain_steps"]
    assert off.total("spec_verify_ct") == 0
    status = server.status()
    assert (status["speculating"], status["reason"]) == (
        False,
        "batch of 4 is above the threshold of 2",
    )


def test_a_prefill_moves_no_step_counter(server):
    run(server, [Request(prompts(1)[0], 8)], THRESHOLD)
    prefill = run(server, [Request(prompt, 0) for prompt in prompts(4)], THRESHOLD)
    decodes = len(prefill.steps)  # overlap scheduling starts one before it sees the requests end
    assert prefill.counters["plain_steps"] == prefill.counters["switches"] == decodes <= 1
    assert prefill.counters["filled_tokens"] > 0


def test_acceptance_after_resume_equals_always_on(server):
    texts = prompts(3, seed=1)
    long = [Request(prompt, 70) for prompt in texts[:2]]
    switched = run(server, [*long, Request(texts[2], 20)], THRESHOLD, watch_draft=True)
    assert switched.modes == [False, True]
    off = switched.counters["plain_steps"]
    rest = [
        Request(p + out[:off], 70 - off) for p, out in zip(texts, switched.tokens[:2], strict=False)
    ]
    always = run(server, rest, ALWAYS)
    for resumed, expected in zip(switched.replies, always.replies, strict=False):
        for key in ("spec_verify_ct", ACCEPTED, "spec_accept_length"):
            assert resumed["meta_info"][key] == expected["meta_info"][key]
        assert resumed["meta_info"]["spec_accept_length"] > 1.2


def test_a_prefix_cached_while_off_has_the_drafts_kv(server):
    (prompt,) = prompts(1, seed=2, shortest=40, longest=40)
    longer = [Request([*prompt, 5, 6, 7], 20)]
    always = run(server, longer, ALWAYS, watch_draft=True)
    run(server, [Request(prompt, 4)], 0, watch_draft=True)
    reused = run(server, longer, ALWAYS, watch_draft="as it is", flush=False)
    assert reused.total("cached_tokens") >= 38
    assert draft_kv_gap(reused, always) < 1e-4


def test_the_resume_threshold_holds_speculation_off_until_load_falls_to_it(tiny, server):
    requests = [Request(p, n) for p, n in zip(prompts(4), (50, 20, 12, 6), strict=True)]
    run(server, requests[:1], 3)
    server.set(speculative_resume_batch_threshold=1)
    try:
        falling = run(server, requests, 3)
    finally:
        server.set(speculative_resume_batch_threshold=None)
    assert falling.tokens == tiny.greedy(requests)
    seen = {(step["requests"], step["on"]) for step in falling.steps}
    assert seen == {(4, False), (3, False), (2, False), (1, True)}
    assert falling.counters["switches"] == 2


def test_hundreds_of_steps_off_with_logging_and_metrics(server):
    logged = server.log.count("Decode batch")
    off = run(server, [Request(prompts(1)[0], 300)], 0)
    assert off.counters["plain_steps"] >= 299
    assert server.log.count("Decode batch") >= logged + 6
    assert "sglang:spec_accept_length" in server.call("/metrics")
    assert run(server, WAVE, THRESHOLD).modes == [True, False, True]


def test_more_than_48_requests_run_together(server):
    crowd = run(server, [Request(prompt, 4) for prompt in prompts(60, longest=8)], 50)
    assert crowd.steps[0]["requests"] == 60
    assert not crowd.steps[0]["on"]
    assert "max_running_requests is 256" in server.log


@pytest.mark.parametrize("value", [-1, "many", 2.5, True, None])
def test_a_bad_live_value_changes_nothing_and_says_why(tiny, value):
    server = tiny.shared("chain")
    server.set(speculative_disable_batch_threshold=5)
    with pytest.raises(RequestError, match="whole number") as refusal:
        server.set(speculative_disable_batch_threshold=value)
    assert refusal.value.status == 400
    assert server.status()["threshold"] == 5


def test_the_checks_fail_when_the_fill_is_skipped(tiny):
    with (
        tiny.start("chain", fault="skipped_fill") as server,
        pytest.raises(AssertionError, match="the draft's KV differs"),
    ):
        assert_switched_cleanly(server, WAVE, tiny.greedy(WAVE))
