"""A server compares its off step and each depth with the full depth, before it serves."""

import pytest

from specdial.control.modes import mode_of
from specdial.control.status import Counters
from specdial.errors import SpecdialError
from specdial.operating.client import RequestError, greedy
from support import HAS_V1, architectures, families, fleet, since
from support.runs import assert_switched_cleanly, prompts, run, wave

WAVE = wave(prompts(5), long=30)
SCHEDULE = "1:3,2:2,3:1"
GRAPHS = [fleet.LARGEST_GRAPH, 4, "--speculative-max-batch-size", 4, "--context-length", 128]
WINDOW = 40  # the short prompts' texts stay within it
MISSED = "a weaker check drops []"


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("windowed")
    target, draft, algorithm = architectures.sliding_window(folder, WINDOW)
    return fleet.Models(target, draft, "--speculative-algorithm", algorithm, "--skip-server-warmup")


@pytest.fixture(scope="module")
def plain_answer(windowed):
    """On this model even a plain server differs from transformers."""
    with fleet.Models(windowed.target, windowed.draft).start() as plain:
        (reply,) = plain.generate([[5, 6, 7]], greedy(8))
    return reply["output_ids"]


def findings(server):
    return server.probe("status")["self_check"].split("; ")


def test_it_leaves_nothing_behind(tiny):
    with tiny.start("overlap", "--skip-server-warmup", "--enable-metrics") as server:
        status = server.probe("status")
        assert status["self_check"] == "passed"
        assert {status[counter] for counter in vars(Counters())} == {0}
        assert status["reason"] == "no decode step yet"
        assert server.probe("held_slots") == (0, 0)
        assert server.probe("cached_slots") == 0
        assert not server.probe("timed_depths")
        assert "sglang:generation_tokens_total{" not in server.call("/metrics")
        (reply,) = server.generate([WAVE[0].prompt], greedy(WAVE[0].tokens))
        assert [reply["output_ids"]] == tiny.greedy(WAVE[:1])


@pytest.mark.parametrize("worker", ["overlap", *fleet.in_full_only("tree")])
def test_unsound_paths_are_dropped_and_the_rest_serves(tiny, worker):
    options = {"environment": fleet.GRAPHS, "fault": "unsound_paths", "sound": False}
    with tiny.start(worker, *GRAPHS, threshold=SCHEDULE, **options) as server:
        status = server.status()
        dropped = [
            each.partition(": its logits differ")[0] for each in status["self_check"].split("; ")
        ]
        off = [] if HAS_V1 else ["dropped the decode step for a one-node verify"]
        assert dropped == [*off, "dropped depth 1", "dropped depth 2"]
        assert all(f"the self-check {what}" in server.log for what in dropped)
        assert status["off_step"] == ("decode" if HAS_V1 else "verify")
        assert status["schedule"] == "1:3,2:0,3:0"

        with pytest.raises(RequestError, match="Depth 2 failed the self-check"):
            server.set(speculative_batch_schedule="4:2")
        assert_switched_cleanly(server, WAVE[:4], tiny.greedy(WAVE[:4]), always=4)
        tuned = run(server, WAVE[:2], "auto")
        assert tuned.tokens == tiny.greedy(WAVE[:2])
        assert {step["depth"] for step in tuned.steps} <= {0, 3}


@pytest.mark.skipif(not fleet.LOOKUP, reason="lookup needs 1.0.1")
@pytest.mark.full
def test_unsound_modes_of_lookup_are_dropped(tiny):
    options = {"threshold": "auto", "fault": "unsound_lookups", "sound": False}
    with tiny.start("overlap", "--skip-server-warmup", **options) as server:
        assert [each.partition(": its logits differ")[0] for each in findings(server)] == [
            "dropped depth 3 (lookup alone)",
            "dropped depth 15 (3 from the draft)",
            "dropped depth 15 (lookup alone)",
        ]
        assert server.probe("modes") == [0, 1, 2, 3, mode_of(1, 0), mode_of(7, 3), mode_of(7, 0)]
        assert run(server, WAVE, "auto", flush=False).tokens == tiny.greedy(WAVE)


def test_an_off_step_with_no_sound_form_stops_start_up(tiny):
    with pytest.raises(SpecdialError, match="no sound way to turn speculation off: its logits"):
        tiny.start("chain", fault="off_at_wrong_positions")


@pytest.mark.once
@pytest.mark.full
def test_skipping_it_lets_the_same_fault_through(tiny):
    with tiny.start("chain", fleet.SKIP_SELF_CHECK, fault="off_at_wrong_positions") as server:
        assert server.status()["self_check"] == "skipped"
        assert run(server, WAVE, 0).tokens != tiny.greedy(WAVE)


@pytest.mark.full
@pytest.mark.parametrize(
    ("flags", "verdict"),
    [
        (["--max-running-requests", 1], "passed"),
        (["--dtype", "bfloat16", "--page-size", 16], "passed"),
        (["--context-length", 24], "skipped"),
    ],
)
def test_it_fits_the_server(tiny, flags, verdict):
    with tiny.start("overlap", *flags, "--skip-server-warmup", sound=False) as server:
        assert server.probe("status")["self_check"] == verdict
        assert ("do not fit in the context" in server.log) == (verdict == "skipped")


@pytest.mark.full
def test_it_sees_a_fault_beyond_the_window_and_one_after_an_accepted_draft(windowed):
    """The prompt is longer than a chunk, and its first decode step fills a page."""
    flags = ["--chunked-prefill-size", 16, "--page-size", 4]
    options = {"fault": "wrong_beyond_the_window_or_after_accepting", "sound": False}
    with windowed.start("chain", *flags, threshold=SCHEDULE, **options) as server:
        beyond, accepting = findings(server)
        assert beyond.startswith("dropped depth 1: its logits differ")
        assert beyond.endswith("after a prompt of 55 tokens")
        assert accepting.startswith("dropped depth 2: its logits differ")
        assert "after a prompt" not in accepting
        assert MISSED in server.log


@pytest.mark.parametrize("worker", fleet.in_full_only(*fleet.MAIN, *fleet.OTHERS))
def test_each_method_is_made_to_accept_a_draft(tiny, worker):
    options = {"threshold": "1:1", "fault": "wrong_after_accepting", "sound": False}
    # With no draft the schedule would set the full depth, which the check takes as right.
    deeper = ["--speculative-num-draft-tokens", 4] * (worker == "lookup")
    with tiny.start(worker, "--skip-server-warmup", *deeper, **options) as server:
        (finding,) = findings(server)
        assert finding.startswith("dropped depth 1: its logits differ")
        assert MISSED in server.log


@pytest.mark.skipif(not since("1.0.1"), reason="the CPU back end has sparse attention from 1.0.1")
@pytest.mark.full
def test_it_sees_wrong_keys_of_a_sparse_indexer(tmp_path):
    target, draft, algorithm = families.glm_5(tmp_path, index_topk=32)
    models = fleet.Models(target, draft, "--speculative-algorithm", algorithm)
    options = {"fault": "wrong_index_keys", "sound": False}
    with models.start("overlap", "--skip-server-warmup", **options) as server:
        (finding,) = findings(server)
        assert finding.startswith("dropped the decode step for a one-node verify: its logits")
        assert "after a prompt of 127 tokens, so SGLang's slower verify pass runs" in finding
        assert server.probe("status")["off_step"] == "verify"
        assert MISSED in server.log


@pytest.mark.full
@pytest.mark.parametrize(
    ("flags", "fits"),
    [
        (["--max-total-tokens", 56], False),
        (["--context-length", 56], False),
        (["--chunked-prefill-size", -1, "--max-prefill-tokens", 32], False),
        (["--chunked-prefill-size", 8], True),
        (["--max-total-tokens", 72, "--swa-full-tokens-ratio", 1], True),  # the smaller pool counts
        (["--context-length", 68], True),
        (["--disable-radix-cache", "--max-running-requests", 1], True),
    ],
    ids=str,
)
def test_the_long_prompt_never_ends_a_launch(windowed, plain_answer, flags, fits):
    with windowed.start("chain", *flags, sound=fits) as server:
        if not fits:
            (finding,) = findings(server)
            assert finding.startswith("partial: did not check text beyond the sliding window")
            assert "the self-check did not check text beyond" in server.log
        (reply,) = server.generate([[5, 6, 7]], greedy(8))
        assert reply["output_ids"] == plain_answer
