"""SGLang's own GPU attention backends and graph runners. None of this runs on a GPU."""

import itertools
from collections import Counter

import pytest

from specdial.tools.gpucheck import tiny
from specdial_dev.prompts import encode_chats
from support import HAS_V1, fleet, gpu_backends, gpu_path
from support.runs import Request, assert_switched_cleanly, draft_kv_gap, prompts, run, wave

SCHEDULE = "1:3,2:2,3:1"
DEPTHS = {1: 3, 2: 2, 3: 1, 4: 0}
# Load rises one request at a time, and falls the same way.
HILL = [
    Request(prompt, tokens, at=index)
    for index, (prompt, tokens) in enumerate(zip(prompts(4, seed=3), (26, 17, 9, 3), strict=True))
]
QUESTIONS = ["A bus goes 45 miles each hour for 4 hours. How far does it go?", "What is 7 plus 8?"]
QUESTIONS += ["Name a colour.", "Name a fruit."]

# By backend: a kernel that decodes, and those of which one verifies.
KERNELS = {
    "triton": ("_fwd_grouped_kernel_stage1", {"_fwd_kernel", "_verify_prefix_stage1"}),
    "fa3": ("flash_attention._paged", {"flash_attention._paged"}),
    "flashinfer": ("flashinfer_kernels.attention", {"flashinfer_kernels.attention"}),
}
DEFAULT_CASES = {("fa3", "overlap-tree"), ("flashinfer", "overlap")}
# On one class of worker, a chain and a tree, with overlap and without, take a backend's every path.
REPEATS = {("fa3", "tree"), ("fa3", "overlap"), ("flashinfer", "chain"), ("triton", "chain")}
REPEATS |= {("flashinfer", "overlap-tree"), ("triton", "overlap-tree")}
CASES = [
    pytest.param(*case, marks=[] if case in DEFAULT_CASES else pytest.mark.full)
    for case in itertools.product(gpu_backends.BACKENDS, fleet.WORKERS)
    if HAS_V1 or case not in REPEATS
]


@pytest.fixture(scope="module")
def shallow(tmp_path_factory):
    models = gpu_backends.shallow_models(tmp_path_factory.mktemp("shallow"))
    yield models
    models.stop()


def assert_took_the_gpu_path(result, backend, worker):
    decodes, verifies = KERNELS[backend]
    for step in result.steps:
        assert (step["backend"], step["graph"]) == (gpu_backends.BACKENDS[backend], True)
        if step["on"]:
            assert any(kernels & verifies for kernels in step["replayed"])
        else:
            assert (step["mode"], step["draft_forwards"]) == ("DECODE", 0)
            assert decodes in step["replayed"][0]
            assert not step["eager"] & {decodes, *verifies}
        if step["depth"] > 1:  # the draft's own steps
            assert any(decodes in kernels for kernels in step["replayed"][:-1])
    assert result.counters["plain_graph_steps"] == result.counters["plain_steps"] > 0
    assert result.counters["filled_tokens"] > 0
    # FlashInfer plans on the host, and the older releases always copy the lengths there.
    overlap = fleet.WORKERS[worker][1]
    on_host = HAS_V1 or backend == "flashinfer" or not overlap
    assert {step["host_lengths"] for step in result.steps} == {on_host}


@pytest.mark.parametrize(("backend", "worker"), CASES)
def test_each_depth(shallow, backend, worker):
    flags = [fleet.SKIP_SELF_CHECK] * (backend == "triton")  # slow there, so it has its own test
    with gpu_backends.start(shallow, backend, worker, *flags, threshold=SCHEDULE) as server:
        gpu_path.assert_reserve_fits(server)
        hill = run(server, HILL, SCHEDULE, watch_draft=True)
    assert hill.tokens == shallow.greedy(HILL)
    assert {(step["requests"], step["depth"]) for step in hill.steps} == set(DEPTHS.items())
    assert hill.modes == [True, False, True]
    assert_took_the_gpu_path(hill, backend, worker)
    # Our own attention, at the full depth and with no graphs.
    always = run(shallow.shared(worker), HILL, 4, watch_draft=True)
    assert draft_kv_gap(hill, always) < 1e-4
    assert hill.accepted > hill.total("spec_verify_ct") / 2


@pytest.mark.full
@pytest.mark.parametrize(("backend", "page"), [("fa3", 1), ("fa3", 16), ("flashinfer", 16)])
def test_the_reserve_follows_the_context_and_the_page(shallow, backend, page):
    flags = ["--page-size", page, fleet.SKIP_SELF_CHECK]
    options = {"threshold": SCHEDULE, "context": tiny.CONTEXT}
    with gpu_backends.start(shallow, backend, "overlap", *flags, **options) as server:
        gpu_path.assert_reserve_fits(server)


@pytest.mark.full
@pytest.mark.once
def test_the_self_check_passes_through_triton(shallow):
    with gpu_backends.start(shallow, "triton", "overlap", threshold=SCHEDULE) as server:
        assert server.probe("status")["self_check"] == "passed"


@pytest.mark.parametrize("worker", fleet.in_full_only("overlap", *["chain"] * HAS_V1))
def test_the_real_model_switches_through_flash_attention(smol, worker):
    requests = wave(encode_chats(smol.tokenizer, QUESTIONS), long=28, short=4)
    with gpu_backends.start(smol, "fa3", worker, "--speculative-max-batch-size", 4) as server:
        gpu_path.assert_reserve_fits(server)
        switched = assert_switched_cleanly(server, requests, smol.greedy(requests), always=4)
    assert_took_the_gpu_path(switched, "fa3", worker)
    assert switched.accepted / switched.total("spec_verify_ct") > 0.7


@pytest.mark.parametrize("worker", fleet.in_full_only("overlap"))
def test_the_real_model_runs_each_of_autos_depths_through_flash_attention(smol, worker):
    depths = [7, 0, 1, 5, 2, 3]
    requests = [Request(prompt, 72) for prompt in encode_chats(smol.tokenizer, QUESTIONS[:2])]
    flags = ["--speculative-num-steps", 7, "--speculative-num-draft-tokens", 8]
    options = {"threshold": "auto", "sizes": [2], "context": 256}
    with gpu_backends.start(smol, "fa3", worker, *flags, **options) as server:
        assert sorted(server.probe("graphs")) == sorted(depths) + [15] * bool(fleet.LOOKUP)
        short = [Request(request.prompt, 12) for request in requests]
        by_itself = run(server, short, "auto")
        server.probe("call", gpu_path.plan_depths_in_turn, depths)
        steered = run(server, requests, "auto")
        assert server.status()["reason"].startswith("auto expects")
    assert by_itself.tokens == [tokens[:12] for tokens in smol.greedy(requests)]
    assert all(step["graph"] for step in by_itself.steps)
    assert steered.tokens == smol.greedy(requests)
    assert_took_the_gpu_path(steered, "fa3", worker)
    steps = Counter(step["depth"] for step in steered.steps)
    assert steps.keys() == set(depths)
    assert steered.counters["plain_graph_steps"] == steps[0]
    assert steered.counters["speculative_steps"] == steps.total() - steps[0]
    assert steered.accepted / steered.total("spec_verify_ct") > 0.5
