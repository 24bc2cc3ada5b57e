"""Scheduler features while the mode flips. Retraction under a full pool is in test_soak.py."""

import threading
import time

import pytest

from specdial.tools.gpucheck import tiny as tiny_files
from support import HAS_V1, fleet, soak
from support.runs import ALWAYS, Flip, Request, draft_kv_gap, prompts, run


def staggered(count=6, seed=6):
    """Prompts that share a prefix and span several chunks, arriving while others decode."""
    prefix, *tails = prompts(count + 1, seed, shortest=20, longest=50)
    return [Request(prefix + tail, 25, at=3 * index) for index, tail in enumerate(tails)]


def assert_flips_cleanly(models, server, requests, **options):
    result = run(server, requests, Flip(0.5), **options)
    for request, output in zip(requests, result.tokens, strict=True):
        assert len(output) == request.tokens
        models.assert_greedy(request.prompt, output)
    assert result.counters["switches"] >= 4
    assert result.accepted > 0
    soak.assert_nothing_is_held(server)
    return result


@pytest.mark.parametrize(
    "flags",
    [
        ["--chunked-prefill-size", 16, "--enable-mixed-chunk", "--disable-radix-cache"],
        ["--page-size", 4, "--chunked-prefill-size", 32, "--max-total-tokens", 320],
        pytest.param(["--page-size", 16], marks=pytest.mark.full),
    ],
    ids=["mixed-chunks-no-radix", "pages-and-eviction", "large-pages"],
)
@pytest.mark.parametrize("worker", ["overlap", *fleet.in_full_only("chain")])
def test_flags(tiny, worker, flags):
    with tiny.start(worker, *flags) as server:
        first = assert_flips_cleanly(tiny, server, staggered())
        assert (first.total("cached_tokens") == 0) == ("--disable-radix-cache" in flags)
        assert_flips_cleanly(tiny, server, staggered(seed=7), flush=False)
        if "--disable-radix-cache" not in flags:
            again = run(server, staggered()[:1], ALWAYS, flush=False)
            evicted = again.total("cached_tokens") == 0
            assert evicted == ("--max-total-tokens" in flags)
            assert again.tokens == first.tokens[:1]
        mixes = "--enable-mixed-chunk" in flags and not HAS_V1  # which turn it off to speculate
        assert (server.probe("count_mixed_batches") > 0) == mixes
        alone = staggered(1)
        filled, drafted = (
            run(server, alone, threshold, watch_draft=True) for threshold in (0, ALWAYS)
        )
        assert draft_kv_gap(filled, drafted) < 1e-4


def test_a_flush_between_runs_that_end_off(tiny, server):
    run(server, staggered(3), 0)
    assert assert_flips_cleanly(tiny, server, staggered(1)).total("cached_tokens") == 0


def test_a_request_at_the_context_limit(tiny, server):
    (prompt,) = prompts(1, shortest=470, longest=470)
    longest = tiny_files.CONTEXT - len(prompt) - 13  # SGLang keeps room for a tree of drafts
    assert_flips_cleanly(tiny, server, [Request(prompt, longest), Request(prompt[:-3], longest)])


@pytest.mark.parametrize("mode", ["in_place", "retract"])
def test_pause_and_resume(tiny, server, mode):
    def pause():
        while server.status()["switches"] < before + 5:
            time.sleep(0.01)
        server.call("/pause_generation", {"mode": mode})
        paused.append(len(server.probe("record")[0]))
        server.call("/continue_generation", {})

    before, paused = server.status()["switches"], []
    pauser = threading.Thread(target=pause)
    pauser.start()
    result = assert_flips_cleanly(tiny, server, [Request(prompt, 250) for prompt in prompts(2)])
    pauser.join()
    assert 0 < paused[0] < len(result.steps)
