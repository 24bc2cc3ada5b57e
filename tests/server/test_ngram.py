"""The trie learns the text of off steps, which look nothing up."""

import pytest

from support import trees
from support.runs import ALWAYS, THRESHOLD, Request, prompts, run

FIRST, *OTHERS = prompts(4, seed=11)


@pytest.fixture(scope="module")
def server(tiny):
    with tiny.start("ngram") as server:
        yield server


def test_text_of_a_request_that_ended_while_off_is_matched(server):
    request = [Request(FIRST, 90)]
    alone = run(server, request, ALWAYS)
    off = run(server, request, 0)
    assert off.counters["draft_forwards"] == 0
    again = run(server, request, ALWAYS, flush=False)
    assert again.tokens == off.tokens == alone.tokens
    assert again.counters["draft_forwards"] == len(again.steps) <= 20 < len(alone.steps) / 2


def test_text_of_a_running_request_is_matched_on_resume(tiny, server):
    """The twin starts later, so on resume its next tokens are some that the other made off."""
    crowd = [Request(prompt, 45) for prompt in OTHERS[:2]]
    requests = [Request(FIRST, 70), Request(FIRST, 40, at=40), *crowd]
    result = run(server, requests, THRESHOLD)
    assert result.tokens == tiny.greedy(requests)
    assert result.modes == [False, True]
    twin = result.replies[1]["meta_info"]
    assert twin["spec_accept_length"] > 5


def test_every_hook_is_listed(server):
    assert trees.unlisted(server.probe("wrapped_functions")) == set()


@pytest.mark.once
def test_a_breadth_of_one_verifies_a_chain(tiny):
    """FlashAttention reads no mask at that breadth, so a tree would give wrong tokens."""
    requests = [Request(prompt, 40) for prompt in OTHERS]
    breadth = ("--speculative-ngram-max-bfs-breadth", 1)
    with tiny.start("ngram", *breadth, condition="verify_without_its_mask") as server:
        result = run(server, requests * 2, ALWAYS)
    assert result.tokens == tiny.greedy(requests * 2)
    assert result.accepted > 10
