"""What replies, SGLang's metrics and the status say of speculation is what happened."""

import re

import pytest

from specdial.operating.client import greedy
from support import HAS_V1, RELEASE, fleet
from support.figures import widths_of
from support.runs import ALWAYS, Request, prompts, run

PROPOSED = "spec_draft_token_num" if RELEASE == "0.5.9" else "spec_num_proposed_drafts"
HISTOGRAM = "spec_accept_histogram" if RELEASE == "0.5.9" else "spec_correct_drafts_histogram"
BONUS = RELEASE == "0.5.9"  # Its metric counts the target's own token, above and below the line.


def gauge(server, name):
    found = re.search(rf"^sglang:{name}{{.*}} (\S+)", server.call("/metrics"), re.M)
    return found and float(found[1])


def test_a_reply_counts_the_drafts_that_were_proposed_at_each_depth(server):
    widths = server.probe("call", widths_of)
    sizes = zip(prompts(5), (60, 60, 28, 16, 6), (0, 0, 3, 6, 9), strict=True)
    result = run(server, [Request(*each) for each in sizes], "2:3,3:2,4:1")
    assert {step["depth"] for step in result.steps} == {0, 1, 2, 3}
    meta = run(server, [Request(prompts(1)[0], 40)], "8:1").replies[0]["meta_info"]
    assert meta[PROPOSED] == meta["spec_verify_ct"] * (widths[1] - 1)

    # With overlap a step may be launched after a request's last, and count for nothing.
    depths = [step["depth"] for step in result.steps if step["depth"]]
    for reply in result.replies[:2]:
        meta = reply["meta_info"]
        verifies, histogram = meta["spec_verify_ct"], meta[HISTOGRAM]
        assert sum(histogram) == verifies
        assert meta[PROPOSED] == sum(widths[depth] - 1 for depth in depths[:verifies])
        accepted = sum(length * count for length, count in enumerate(histogram))
        assert meta["spec_accept_rate"] == accepted / meta[PROPOSED] > 0
        assert meta["spec_accept_length"] == 1 + accepted / verifies


def test_sglangs_accept_rate_is_of_the_drafts_that_were_proposed(server):
    width = server.probe("call", widths_of)[1]
    run(server, [Request(prompts(1)[0], 200)], "8:1")  # It outlasts two intervals of the log.
    accepted = gauge(server, "spec_accept_length") - 1
    assert accepted > 0
    assert gauge(server, "spec_accept_rate") == pytest.approx(
        (accepted + BONUS) / (width - 1 + BONUS)
    )
    if not HAS_V1:
        assert gauge(server, "spec_num_steps") == 1
        assert gauge(server, "spec_num_draft_tokens") == width


@pytest.mark.full
@pytest.mark.parametrize("method", fleet.OTHERS)
def test_the_other_methods_count_their_proposals_too(tiny, method):
    server = tiny.shared(method)
    for depth, width in server.probe("call", widths_of).items():
        if depth:
            result = run(server, [Request(prompts(1)[0], 24)], f"8:{depth}")
            assert result.total(PROPOSED) == result.total("spec_verify_ct") * (width - 1) > 0


def test_the_status_says_when_the_server_is_idle_and_forgets_an_old_settings_step(server):
    server.set(speculative_disable_batch_threshold=ALWAYS)
    chunks = server.stream({"input_ids": prompts(1)[0], "sampling_params": greedy(450)})
    next(chunks)
    assert not server.status()["idle"]
    list(chunks)
    status = server.status()
    assert (status["idle"], status["depth"]) == (True, 3)
    server.set(speculative_disable_batch_threshold=0)
    status = server.status()
    assert (status["idle"], status["speculating"], status["estimated_gain"]) == (True, False, None)
    assert gauge(server, "specdial_speculating") == gauge(server, "specdial_depth") == 0
