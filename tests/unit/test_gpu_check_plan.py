"""Which launches gpu-check makes, and how it judges what they did."""

import argparse
from types import SimpleNamespace

import pytest

from specdial.errors import SpecdialError
from specdial.tools.gpucheck import command, policies, request_kinds, startup
from specdial.tools.gpucheck.check import Servers
from specdial.tools.gpucheck.measure import Step
from specdial.tools.gpucheck.plan import MAX_BATCH, NO_OVERLAP, Plan


def plan(words, release="1.0.1"):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    command.add_arguments(parser)
    args, args.server_flags = parser.parse_known_args(words.split())
    return Plan(args, release)


def step(requests, depth, graph=True, context=0):
    return Step(1, 0.0, requests, context, depth, graph)


def test_sglangs_own_backend_comes_first():
    default = plan("")
    assert [launch[:2] for launch in default.launches] == [
        ("EAGLE3", "default"),
        ("NEXTN", "default"),
        ("EAGLE3", "flashinfer"),
        ("EAGLE3", "triton"),
    ]
    assert "--attention-backend" not in default.plain_flags(default.launches[0], "model")
    assert default.plain_flags(default.launches[-1], "model")[-1] == "triton"


def test_both_workers_run_where_there_are_two():
    both = plan("--target T --draft D --backend fa3", "0.5.9")
    assert both.launches == [("EAGLE3", "fa3", "v1"), ("EAGLE3", "fa3", "v2")]
    overlap_off = [NO_OVERLAP in both.speculative_flags(each, "D") for each in both.launches]
    assert overlap_off == [True, False]
    assert not any(NO_OVERLAP in both.plain_flags(each, "T") for each in both.launches)
    tree = plan("--speculative-eagle-topk 2", "0.5.9")
    assert {launch.worker for launch in tree.launches} == {"v1"}
    assert tree.notes == ["SGLang 0.5.9 serves a tree with the v1 worker only."]


def test_the_plain_server_gets_no_speculative_flag():
    given = plan("--target T --tp 2 --speculative-num-steps=5 --speculative-batch-schedule 2:5")
    launch = given.launches[0]
    assert given.plain_flags(launch, "T")[-2:] == ["--tp", "2"]
    assert given.speculative_flags(launch, None)[-2:] == ["--speculative-num-steps", "5"]
    assert (launch.algorithm, given.ranks, given.schedule) == ("NEXTN", 2, ((2, 5),))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("model", "A model is given as --target"),
        ("--draft D", "--draft needs its --target"),
        ("--tp-size 3", "cannot be split over 3 ranks"),
        ("--tp-size two", "must be a whole number"),
        ("--worker v1", "has one worker"),
        ("--batch-sizes 0", "1 or more"),
        ("--target T --shape tiny", "--shape is for a random model"),
        ("--target T --speculative-algorithm EAGLE3", "needs a draft"),
        ("--speculative-algorithm DFLY", "no random model for DFLY"),
        ("--speculative-algorithm DSPARK --tp-size 8", "for DSPARK is tiny, for up to 4 ranks"),
        ("--speculative-batch-schedule 64:1", "up to 16 requests"),
        ("--speculative-batch-schedule 4", "is not a batch size and a depth"),
    ],
)
def test_bad_flags_are_refused_before_any_server_starts(words, message):
    with pytest.raises(SpecdialError, match=message):
        plan(words)


@pytest.mark.parametrize(
    ("steps", "fault"),
    [
        ([step(2, 3), step(4, 1), step(5, 0)], None),
        ([step(2, 3), step(5, 0)], "depth 1 never ran"),
        ([step(2, 3), step(4, 1), step(3, 3), step(5, 0)], "3 requests ran at depth 3"),
        ([step(2, 3), step(4, 1, graph=False), step(5, 0)], "depth 1 replayed no graph"),
    ],
)
def test_a_schedule_must_be_followed_in_graphs(steps, fault):
    finding = policies.judge_schedule(((2, 3), (4, 1)), steps)
    assert finding.passed == (fault is None)
    assert fault is None or fault in finding.text


@pytest.mark.parametrize(("resumed", "passes"), [(9000, True), (8192, False)])
def test_a_long_batch_must_resume_while_it_is_long(resumed, passes):
    steps = [step(16, 0, context=9600), step(15, 3, context=resumed)]
    assert policies.judge_long_batch(steps).passed == passes


@pytest.mark.parametrize(
    ("outcome", "asked", "passes"),
    [
        ("passed", False, True),
        ("skipped", True, None),
        ("skipped", False, False),
        ("dropped depth 1", False, False),
        ("partial: did not check depth 1", False, None),
    ],
)
def test_only_a_whole_self_check_passes(outcome, asked, passes):
    assert startup.self_check({"self_check": outcome}, asked).passed is passes


def test_graphs_must_stay_within_their_reserve():
    log = (
        "[0] specdial: 90 MiB are reserved for the graphs of other depths, about 7 tokens of KV.\n"
        "[0] specdial: graph memory: attention buffers take 9.50 MiB, of 10.00 MiB reserved; "
        "outputs, executables and larger batches have 80.00 MiB more.\n"
        "[0] specdial: graph memory: capture took 100 MiB of the device, of 90 MiB reserved.\n"
    )
    assert [finding.passed for finding in startup.graph_memory(log)] == [None, True, False]
    assert "not in the log" in startup.graph_memory("")[0].text


def test_the_largest_speculative_batch_goes_to_the_switching_server_alone():
    given = plan("--speculative-max-batch-size 256")
    flags = Servers(given, given.launches[0], "T", "D").flags
    assert flags["switching"][-2:] == [MAX_BATCH, 256]
    assert MAX_BATCH not in flags["always on"]
    small = plan("--speculative-max-batch-size 8")
    assert small.max_batch == 16
    assert "is raised to 16" in small.notes[0]


def test_no_batch_is_larger_than_the_server_runs():
    few = plan("--max-running-requests 6")
    assert few.batch_sizes == [1, 4, 6]
    assert "up to 6 requests" in few.notes[0]
    assert policies.every_depth([0, 1, 2, 3], few.running) == ((1, 3), (2, 2), (3, 1))


@pytest.mark.parametrize(
    ("context", "pool", "running", "flag"),
    [
        (762, 16384, 16, None),
        (250, 16384, 16, "--context-length"),
        (762, 8192, 16, "--max-total-tokens"),
        (762, 16384, 8, "--max-running-requests"),
    ],
)
def test_a_long_batch_that_cannot_fit_names_the_flag(context, pool, running, flag):
    info = {"max_req_input_len": context, "max_total_num_tokens": pool}
    lack = policies.long_batch_lacks(info, running)
    assert flag in lack if flag else lack is None


@pytest.mark.parametrize(
    ("token", "accepted", "depth", "passes"),
    [
        (5, 0, 3, True),
        (6, 0, 3, True),  # The plain server finds it nearly as likely.
        (7, 0, 3, False),
        (9, 0, 3, False),
        (5, 1, 3, False),
        (5, 0, 0, False),
    ],
)
def test_seeded_requests_need_plains_tokens_and_no_drafts(token, accepted, depth, passes):
    tops = [[-0.0001, 5, None], [-0.0002, 6, None], [-0.002, 7, None]]  # At a temperature of 1,000.
    reply = {"output_ids": [5], "meta_info": {"output_top_logprobs": [tops]}}
    plain = SimpleNamespace(generate=lambda *args, **kwargs: [reply] * 4)
    outputs, counts = [[token], [5], [5], [5]], [accepted, 0, 0, 2]
    served = request_kinds.Served(request_kinds.seeded(), outputs, counts, [step(4, depth)])
    assert request_kinds.judge(served, [[1]] * 4, plain, 0.3).passed == passes
