"""The families that people serve: a fill and a true decode step, on a tiny model of each."""

import numpy as np
import pytest

from specdial.operating.client import RequestError
from support import HAS_V1, RELEASE, families, fleet, limits, lookups, since
from support.runs import ALWAYS, THRESHOLD, Request, prompts, relative_gap, run, wave

newest = pytest.mark.skipif(not since("1.0.1"), reason="the CPU back end has them from 1.0.1")
WAVE = wave(prompts(5), long=36, short=6)
FP8 = ["--kv-cache-dtype", "fp8_e4m3"]
GRAPHS = [fleet.LARGEST_GRAPH, 4, "--context-length", 256]
CHECKPOINTS = ["--mamba-track-interval", 64]


def case(name, *flags, full=True, graphs=False):
    marks = [*([pytest.mark.full] if full else []), *([] if name == "kimi" else [newest])]
    label = "-".join([name, *(flag.strip("-") for flag in flags[:1]), *["graphs"] * graphs])
    return pytest.param(name, list(flags), graphs, marks=marks, id=label)


def start(tmp_path, name, *flags, graphs=False, worker="overlap", **shape):
    target, draft, algorithm = getattr(families, name)(tmp_path, **shape)
    # Or a hybrid's states would take half of the machine's memory.
    states = [] if "--mamba-full-memory-ratio" in flags else ["--max-mamba-cache-size", 64]
    models = fleet.Models(target, draft, "--skip-server-warmup", *states, *flags)
    more = ["--speculative-algorithm", algorithm, *(GRAPHS if graphs else [])]
    variables = {"SGLANG_MAMBA_CONV_DTYPE": "float32", **(fleet.GRAPHS if graphs else {})}
    setting = "1:3,2:2,5:1" if graphs else THRESHOLD  # a depth has graphs only if it is named
    return models, models.start(worker, *more, environment=variables, threshold=setting)


def assert_serves_well(server, check_answers, rounding=1e-4, graphs=False, **options):
    status = server.probe("status")
    assert (status["draft_upkeep"], status["off_step"]) == ("fill", "decode")
    server.generate([WAVE[0].prompt], {"max_new_tokens": 2}, **options)
    switched = run(server, WAVE, THRESHOLD, watch_draft=True, **options)
    check_answers(switched)
    assert switched.modes == [True, False, True]
    off = [step for step in switched.steps if not step["on"]]
    assert {(step["mode"], step["draft_forwards"]) for step in off} == {("DECODE", 0)}
    always = run(server, WAVE, ALWAYS, watch_draft=True, **options)
    check_answers(always)
    assert always.accepted > 0 < switched.accepted
    assert relative_gap(switched, always) < rounding
    for depth in (1, 2):
        result = run(server, WAVE, f"5:{depth}", **options)
        check_answers(result)
        assert (5, depth) in {(step["requests"], step["depth"]) for step in result.steps}
    server.probe("count_draft_heads")
    filled = server.probe("status")["filled_tokens"]  # of rank 0: over HTTP the ranks have no order
    plain = run(server, WAVE, 0, **options)
    check_answers(plain)
    assert server.probe("count_draft_heads") == 0
    assert server.probe("status")["filled_tokens"] > filled
    assert all(step["graph"] for step in plain.steps if graphs and step["requests"] <= 4)


def as_transformers(models):
    def check(result):
        assert len(set(np.diff(result.tokens[0]))) > 2  # or the context would not matter
        for request, answer in zip(WAVE, result.tokens, strict=True):
            models.assert_greedy(request.prompt, answer)

    return check


def as_plain(models, **options):
    with models.start("plain-overlap") as plain:
        expected = run(plain, WAVE, flush=False, **options).tokens

    def check(result):
        assert result.tokens == expected

    return check


@pytest.mark.parametrize(
    ("name", "flags", "graphs"),
    [
        case("qwen3_next"),
        case("qwen3_5", full=False, graphs=True),
        case("qwen3_next", "--enable-linear-replayssm-spec"),
        case("qwen3_next", "--mamba-radix-cache-strategy=extra_buffer_lazy"),
        case("nemotron_h"),
        case("glm_5", full=False, graphs=True),
        case("deepseek_v3_2"),
        case("gpt_oss"),
        case("kimi"),
        case("kimi", "--tp-size=2"),
    ],
)
def test_a_family_gives_transformers_tokens(tmp_path, name, flags, graphs):
    if (name, RELEASE) == ("kimi", "0.5.9"):
        pytest.skip("it has no EAGLE-3 draft with MLA")
    looks_up = name in ("qwen3_5", "nemotron_h", "glm_5")
    models, server = start(tmp_path, name, *flags, *fleet.LOOKUP * looks_up, graphs=graphs)
    with server:
        sparse = name in ("glm_5", "deepseek_v3_2")
        rounding = 0.02 if sparse else 1e-4  # the indexer's keys are in fp8
        assert_serves_well(server, as_transformers(models), rounding, graphs)
        if looks_up:
            lookups.assert_every_mode(models, server)


@pytest.mark.full
@newest
def test_glm_5_with_fp8_kv_on_two_ranks_with_dp_attention(tmp_path):
    """The indexer keeps 8 keys here. One rank has every request, so the other is idle."""
    models, server = start(tmp_path, "glm_5", *FP8, *fleet.attention_dp(2), index_topk=8)
    on_one = {fleet.RANK_KEY: 0}
    with server:
        assert_serves_well(server, as_plain(models, **on_one), rounding=0.05, **on_one)
        (busy, _), (idle, _) = server.probe_all("record")
        assert len(idle) == len(busy)
        assert {step["requests"] for step in idle} == {0}


@pytest.mark.parametrize("worker", fleet.EACH_CLASS)
def test_fp8_kv_with_its_scales(tiny, worker):
    models = fleet.Models(tiny.target, tiny.draft, *FP8)
    with models.start(worker, condition="kv_scales") as server:
        assert_serves_well(server, as_plain(models), rounding=0.05)


@newest
@pytest.mark.parametrize("name", ["qwen3_next", *fleet.in_full_only("nemotron_h", "glm_5")])
def test_a_radix_hit_on_text_that_was_decoded_while_off(tmp_path, name):
    shape = {"index_topk": 256} if name == "glm_5" else {}
    models, server = start(tmp_path, name, *CHECKPOINTS, **shape)
    (prompt,) = prompts(1, shortest=50, longest=50)
    with server:
        server.generate([[5, 6]], {"max_new_tokens": 2})
        (answer,) = run(server, [Request(prompt, 30)], 0).tokens
        again = [Request([*prompt, *answer, 9], 20)]
        hit = run(server, again, ALWAYS, watch_draft="as it is", flush=False)
        assert hit.total("cached_tokens") == 64
        models.assert_greedy(again[0].prompt, hit.tokens[0])
        fresh = run(server, again, ALWAYS, watch_draft=True)
        assert hit.accepted == fresh.accepted > 0
        assert relative_gap(hit, fresh) < (0.02 if name == "glm_5" else 1e-4)


@newest
@pytest.mark.full
def test_a_hybrid_runs_more_requests_than_its_scratch_holds(tmp_path):
    room = ["--max-total-tokens", 16384, "--mamba-full-memory-ratio", 0.02]
    models, server = start(tmp_path, "qwen3_next", *room)
    crowd = [Request(prompt, 4) for prompt in prompts(60, longest=8)]
    with server:
        assert server.probe("scratch_rows") == 48 + 1
        passes = server.probe("call", limits.tuning_passes, 48)
        assert passes == [("TARGET_VERIFY", 48 * 4), ("DECODE", 256)]
        server.generate([[5, 6]], {"max_new_tokens": 2})
        result = run(server, [*crowd, Request([5, 6, 7], 20)], 48)
        assert (result.steps[0]["requests"], result.modes) == (61, [False, True])
        for request, answer in zip(crowd, result.tokens, strict=False):
            models.assert_greedy(request.prompt, answer)
        with pytest.raises(RequestError, match="above --speculative-max-batch-size"):
            server.set(speculative_disable_batch_threshold=49)


@pytest.mark.full
@pytest.mark.skipif(HAS_V1, reason="only the later worker's extend can be cut")
def test_a_cut_extend_that_writes_nothing_is_dropped(tiny):
    with tiny.start("overlap", fault="cut_too_early", sound=False) as server:
        status = server.status()
        assert status["self_check"].startswith("dropped the fill: ")
        assert "a shortcut moves its guesses" in status["self_check"]
        assert (status["draft_upkeep"], status["off_step"]) == ("extend", "decode")
        assert run(server, WAVE, THRESHOLD).tokens == tiny.greedy(WAVE)


@newest
@pytest.mark.full
def test_without_a_proof_a_sparse_model_takes_the_safest_paths(tmp_path):
    target, draft, _ = families.glm_5(tmp_path)
    models = fleet.Models(target, draft, "--speculative-algorithm", "EAGLE")
    with models.start("overlap", fault="nothing_proved", sound=False) as server:
        status = server.status()
        assert (status["draft_upkeep"], status["off_step"]) == ("extend", "verify")
        switched = run(server, WAVE, THRESHOLD)
        assert switched.modes == [True, False, True]
        as_transformers(models)(switched)


@pytest.mark.skipif(HAS_V1, reason="these always keep SGLang's cap for a hybrid")
def test_a_hybrids_cap_rises_only_where_its_scratch_can_be_sized(tmp_path):
    target, draft, algorithm = families.qwen3_next(tmp_path)
    flags = ["--speculative-algorithm", algorithm, "--max-total-tokens", 4096]
    report = fleet.Models(target, draft).doctor("overlap", *flags, environment=fleet.GRAPHS)
    assert report["max_running_requests"] == (256 if since("1.0.1") else 48)
    assert report["graphs"]["kv_share"] == 1
