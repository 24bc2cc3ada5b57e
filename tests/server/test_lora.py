"""LoRA under imitated graphs, with SGLang's own backends."""

import json

import pytest

from specdial.control.modes import drafted_of, mode_of
from specdial.tools.gpucheck import tiny as tiny_files
from specdial_dev.loras import PROJECTIONS
from support import architectures, fleet, gpu_backends, loras, since
from support.forked import call_in_fork
from support.lookups import hold
from support.loras import NAMES
from support.runs import Flip, Request, prompts, run

pytestmark = pytest.mark.skipif(not since("0.5.23"), reason="LoRA needs 0.5.23")
newest = pytest.mark.skipif(not since("1.0.1"), reason="this needs 1.0.1")
SCHEDULE = "2:3,3:1"


@pytest.fixture(scope="module")
def adapted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora")
    with loras.Adapted(gpu_backends.shallow_models(folder), folder) as adapted:
        yield adapted


@pytest.fixture(scope="module")
def server(adapted):
    with adapted.start("overlap", threshold="auto") as server:
        yield server


def assert_every_mode(adapted, server, **options):
    """Two adapters and the base model share each batch. Returns the modes that ran."""
    requests, modes = adapted.echoing(), server.probe("modes")
    for mode in sorted(modes, key=drafted_of, reverse=True):
        server.probe_all("call", hold, mode)
        before = looked_up(server)
        held = run(server, requests, "keep", lora_path=NAMES, **options)
        assert held.tokens == adapted.expected(requests), f"tokens differ in mode {mode}"
        assert {(step["mode_number"], step["graph"]) for step in held.steps} == {(mode, True)}
        assert {step["mode"] for step in held.steps} == {"TARGET_VERIFY" if mode else "DECODE"}
        assert max(step["requests"] for step in held.steps) == len(NAMES)
        assert (held.counters["plain_steps"] > 0) == (mode == 0)
        assert (held.accepted > 0) == (mode > 0), f"mode {mode} accepted {held.accepted}"
        if mode and server.probe("status")["lookup"]:
            assert looked_up(server) > before, f"no guess of lookup's was accepted in mode {mode}"
    return set(modes)


def looked_up(server):
    return sum(status["lookup_accepted_tokens"] for status in server.probe_all("status"))


def test_each_adapter_changes_the_answer(adapted):
    same, names = [Request(prompts(1)[0], 12)] * 4, [*NAMES, "late"]
    answers = adapted.expected(same, names)
    assert len(set(map(tuple, answers))) == len(names)
    assert answers == [adapted.merged(name).greedy(same)[0] for name in names]


def test_two_adapters_and_the_base_model_in_every_mode(adapted, server):
    lookups = {mode_of(3, 0), mode_of(15, 3)} if fleet.LOOKUP else set()
    assert {0, 1, 2, 3, *lookups} <= assert_every_mode(adapted, server)


def test_an_adapter_is_loaded_while_requests_run(adapted, server):
    """Five requests have no graph, and those that leave change each row's adapter."""
    names = ["late", *NAMES, "late"]
    requests = [Request(text, 4 + 4 * place) for place, text in enumerate(prompts(len(names)))]
    adapter = {"lora_name": "late", "lora_path": str(adapted.paths["late"])}
    first = adapted.echoing(24)
    loaded, before = loras.load_during(server, adapter, first, Flip(0.4))
    assert before.tokens == adapted.expected(first)
    assert 0 < loaded < len(before.steps)
    after = run(server, requests, Flip(0.4), lora_path=names)
    assert after.tokens == adapted.expected(requests, names)
    assert {step["graph"] for step in after.steps} == {True, False}
    assert len({step["depth"] for step in before.steps + after.steps}) > 3
    assert min(before.counters["switches"], after.counters["switches"]) > 0


def test_each_depth_has_buffers_of_its_own_within_the_reserve(server):
    assert_own_buffers(server)


def assert_own_buffers(server):
    found = server.probe("call", loras.buffers)
    addresses = [address for held, _, _ in found.values() for address in held]
    assert len(addresses) == len(set(addresses))
    assert all(0 < sum(held.values()) <= reserved for held, _, reserved in found.values())


def test_auto_remembers_apart_from_a_server_without_lora(server):
    key = server.probe("call", loras.state_key)
    assert key["way of stepping"] == "graphs, overlap, LoRA by csgmv"


def test_doctor_reserves_for_adapters_however_they_are_asked_for(adapted):
    without, implied, enabled = (
        adapted.models.doctor("overlap", *flags, environment=fleet.GRAPHS)["graphs"]
        for flags in ([], adapted.flags, [*adapted.flags, "--enable-lora"])
    )
    assert without["reserved_bytes"] < implied["reserved_bytes"] == enabled["reserved_bytes"]


def test_doctor_refuses_what_sglang_does(adapted):
    assert adapted.models.doctor("overlap", *adapted.flags)["ok"]
    (reason,) = adapted.models.doctor("draft-model", *adapted.flags)["refused"]
    assert reason.startswith("LoRA is only compatible with")


@newest
@pytest.mark.full
def test_the_experts_slab_is_reserved_and_made_for_the_largest_graph(tmp_path):
    target, draft, algorithm = architectures.grouped_attention_with_mtp(tmp_path)
    models = fleet.Models(target, draft, "--speculative-algorithm", algorithm, "--enable-lora")
    flags = ["--max-lora-rank", 8, "--lora-target-modules", "all", "--lora-backend", "triton_v2"]
    reports = [
        models.doctor("overlap", *flags, "--moe-runner-backend", runner, environment=fleet.GRAPHS)
        for runner in ("triton", "lora_triton")
    ]
    assert reports[0]["graphs"]["reserved_bytes"] < reports[1]["graphs"]["reserved_bytes"]
    assert call_in_fork(loras.slab_tokens) == [
        {"is_prefill": True, "max_tokens": 2048, "decode_max_tokens": 32},
        {"is_prefill": False, "max_tokens": 32},
    ]


@newest
def test_lookup_alone_refuses_a_backend_whose_graphs_cannot_verify(adapted):
    flags = [*adapted.flags, "--lora-backend", "torch_native"]
    assert adapted.models.doctor("lookup", *flags)["ok"]
    (reason,) = adapted.models.doctor("lookup", *flags, environment=fleet.GRAPHS)["refused"]
    assert "--lora-backend torch_native" in reason


@pytest.mark.full
def test_a_wrong_segment_gives_wrong_text_and_the_self_check_drops_it(adapted):
    options = {"threshold": SCHEDULE, "fault": "segments_of_the_full_depth", "sound": False}
    with adapted.start("overlap", **options) as server:
        (finding,) = server.probe("status")["self_check"].split("; ")
        assert finding.startswith("dropped depth 1: its logits differ")
        server.probe("call", hold, 1)
        requests = adapted.echoing()
        tokens = run(server, requests, "keep", lora_path=NAMES).tokens
        same = [
            ours == theirs for ours, theirs in zip(tokens, adapted.expected(requests), strict=True)
        ]
        assert same == [False, True, False]


@pytest.mark.full
@pytest.mark.parametrize(
    ("worker", "backend", "setting"),
    [
        ("overlap", "triton", SCHEDULE),
        ("tree", "csgmv", SCHEDULE),
        ("ngram", "csgmv", "2:5,3:2"),
        *(
            pytest.param(*each, marks=newest)
            for each in [
                ("lookup", "csgmv", "2:15,3:2"),
                ("dflash", "triton", "2:4,3:2"),
                ("dspark", "csgmv", "2:4,3:2"),
            ]
        ),
    ],
)
def test_each_method_and_backend(adapted, worker, backend, setting):
    flags = ["--lora-backend", backend, *fleet.with_lookup(worker)]
    with adapted.start(worker, *flags, threshold=setting) as server:
        assert len(assert_every_mode(adapted, server)) > 2
        assert_own_buffers(server)


@pytest.mark.full
@pytest.mark.parametrize(
    "write", [architectures.eagle, architectures.grouped_attention_with_a_useful_mtp]
)
def test_eagle_and_mtp(tmp_path, write):
    target, draft, algorithm = write(tmp_path)
    flags = ["--speculative-algorithm", algorithm, *fleet.LOOKUP]
    with (
        loras.Adapted(fleet.Models(target, draft), tmp_path) as adapted,
        adapted.start("overlap", *flags, threshold=SCHEDULE) as server,
    ):
        assert {0, 1, 3} <= assert_every_mode(adapted, server)


@newest
@pytest.mark.full
def test_two_ranks_load_adapters_of_the_tables_that_the_draft_shares(tmp_path):
    """They load beside the steps, into too few slots for all, and one is unloaded."""
    target, draft, algorithm = architectures.eagle(tmp_path)
    adapted = loras.Adapted(fleet.Models(target, draft), tmp_path, ("embed_tokens", "lm_head"), 1)
    requests = [Request(prompt, 10) for prompt in prompts(len(NAMES), longest=5)]
    expected = adapted.greedy(requests)
    base = adapted.models.greedy(requests)
    assert [a == b for a, b in zip(expected, base, strict=True)] == [False, True, False]
    flags = ["--speculative-algorithm", algorithm, "--tp-size", 2, "--enable-lora-overlap-loading"]
    slots = ["--max-device-loras", 2, "--max-host-loras", 4]
    with adapted.start("overlap", *flags, *slots, sizes=(2,)) as server:
        assert server.probe("status")["draft_upkeep"] == "fill"
        flipped = run(server, requests, Flip(0.4), lora_path=NAMES)
        assert flipped.tokens == expected
        assert flipped.counters["switches"] > 2
        assert server.call("/unload_lora_adapter", {"lora_name": NAMES[0]})["success"]
        assert run(server, requests[1:], Flip(0.4), lora_path=NAMES[1:]).tokens == expected[1:]


@pytest.mark.full
def test_each_depth_has_routing_buffers_for_the_experts(adapted):
    """SGLang would empty one depth's as it made the next one's, and never makes them larger."""
    options = {"threshold": "1:3,4:1", "condition": "lora_on_experts"}
    with adapted.start("overlap", **options) as server:
        found = server.probe("call", loras.buffers)
        assert {depth: tokens for depth, (_, tokens, _) in found.items()} == {0: 4, 1: 8, 3: 16}
        assert {0, 1, 3} == assert_every_mode(adapted, server)


@pytest.mark.full
def test_with_no_adapter_at_the_start_the_self_check_says_so(adapted):
    flags = ["--enable-lora", "--max-lora-rank", 8, "--lora-target-modules", "o_proj"]
    with adapted.start("overlap", flags=flags, threshold=SCHEDULE, sound=False) as server:
        assert server.probe("status")["self_check"].startswith("partial: did not check LoRA")
        for name in filter(None, NAMES):
            adapter = {"lora_name": name, "lora_path": str(adapted.paths[name])}
            server.call("/load_lora_adapter", adapter)
        assert {0, 1, 3} == assert_every_mode(adapted, server)


@newest
@pytest.mark.full
@pytest.mark.parametrize("worker", ["overlap", "lookup"])
def test_dp_attention_with_an_idle_rank(tmp_path, worker):
    target = tiny_files.write_target(tmp_path / "target", model_type="qwen3", num_hidden_layers=4)
    taps = {"eagle_aux_hidden_state_layer_ids": [0, 1, 2]}
    models = fleet.Models(target, tiny_files.write_draft(tmp_path / "draft", eagle_config=taps))
    with loras.Adapted(models, tmp_path) as adapted:
        pinned = [
            json.dumps({"lora_name": name, "lora_path": str(adapted.paths[name]), "pinned": True})
            for name in filter(None, NAMES)
        ]
        flags = ["--lora-paths", *pinned, "--lora-backend", "triton", *fleet.attention_dp(2)]
        options = {"threshold": SCHEDULE, "condition": "lora_under_dp_graphs"}
        with adapted.start(worker, flags=flags, **options) as server:
            assert {0, 1, 3} <= assert_every_mode(adapted, server, **{fleet.RANK_KEY: 0})
            # The busy rank now has no graph, although the idle rank's batch would fit in one.
            names = [*NAMES, *reversed(NAMES)]
            requests = [Request(text, 6) for text in prompts(len(names))]
            for mode in (3, 0):
                server.probe_all("call", hold, mode)
                large = run(server, requests, "keep", lora_path=names, **{fleet.RANK_KEY: 0})
                assert large.tokens == adapted.expected(requests, names)
                assert (mode, False) in {(step["depth"], step["graph"]) for step in large.steps}


@newest
@pytest.mark.full
@pytest.mark.parametrize("backend", ["csgmv", "triton_v2"])
def test_sglangs_own_kernels_on_every_projection_and_the_head(tmp_path, backend):
    target = tiny_files.write_target(tmp_path / "target", num_hidden_layers=1)
    adapted = loras.Adapted(fleet.Models(target, None), tmp_path, (*PROJECTIONS, "lm_head"))
    flags = ["--lora-backend", backend, fleet.SKIP_SELF_CHECK]
    requests = [Request(prompt, 4) for prompt in prompts(len(NAMES), longest=5)]
    expected = adapted.greedy(requests)
    assert expected != adapted.models.greedy(requests)
    options = {"sizes": (4,), "threshold": "2:3,3:1", "condition": "lora_of_triton_v2"}
    with adapted.start("lookup", *flags, **options) as server:
        for mode in (0, 1, 3):
            server.probe("call", hold, mode)
            held = run(server, requests, "keep", lora_path=NAMES)
            assert held.tokens == expected
            assert {(step["depth"], step["graph"]) for step in held.steps} == {(mode, True)}
