"""SmolLM2 and the shipped draft."""

import json

import pytest

from specdial_dev.prompts import encode_chats
from specdial_dev.smol import TARGET, fetch, write_useless_draft
from support import fleet
from support.runs import Request, assert_switched_cleanly, run, wave

QUESTIONS = [
    "Mia packs 6 boxes with 14 candles in each and gives away 9. How many are left?",
    "A bus goes 45 miles each hour for 4 hours. How far does it go?",
    "Name a colour.",
    "What is 7 plus 8?",
]


@pytest.fixture(scope="module")
def requests(smol):
    return wave(encode_chats(smol.tokenizer, QUESTIONS), long=36, short=5)


@pytest.mark.full  # the next test compares with transformers too
def test_plain_decoding_equals_transformers(smol, requests):
    with smol.start() as server:
        assert run(server, requests).tokens == smol.greedy(requests)


@pytest.mark.parametrize("worker", ["overlap"])
def test_switching_keeps_the_tokens_and_the_draft(smol, requests, worker):
    with smol.start(worker) as server:
        switched = assert_switched_cleanly(server, requests, smol.greedy(requests))
    assert switched.accepted / switched.total("spec_verify_ct") > 0.7


@pytest.mark.full
@pytest.mark.once
def test_the_small_model_drafts_for_the_larger_one(requests):
    models = fleet.Models(fetch(TARGET.replace("135M", "360M")), fetch())
    config = {"model": str(fetch()), "num_speculative_tokens": 3, "disable_by_batch_size": 3}
    shorter = wave([request.prompt for request in requests], long=28, short=4)
    with models.start("plain-overlap", "--speculative-config", json.dumps(config)) as server:
        assert server.status()["worker"] == "StandaloneWorkerV2"
        result = run(server, shorter, 2)
    for request, tokens in zip(shorter, result.tokens, strict=True):
        models.assert_greedy(request.prompt, tokens)
    assert result.modes == [True, False, True]
    assert result.counters["caught_up_tokens"] > 0
    assert sum(step["draft_forwards"] for step in result.steps if not step["on"]) == 0
    assert result.accepted / result.total("spec_verify_ct") > 1


@pytest.mark.full
def test_in_bfloat16_the_check_accepts_the_fill_and_rejects_a_wrong_one(smol):
    with smol.start("chain", "--dtype", "bfloat16") as server:
        assert server.status()["draft_upkeep"] == "fill"
        assert "K and V differ" in server.probe("check_fill", "position")


@pytest.mark.full  # it depends on real step times
def test_auto_leaves_a_useless_draft_at_one_request(requests, tmp_path):
    models = fleet.Models(fetch(), write_useless_draft(tmp_path))
    # Under a threshold at first, since auto would learn the answer from the server's own warm-up.
    with models.start("overlap", "--speculative-max-batch-size", 4, threshold=0) as server:
        steps = run(server, [Request(requests[0].prompt, 100)], "auto").steps
    assert steps[0]["on"]
    assert sum(step["on"] for step in steps[50:]) <= 5
